"""The manuals of the general checks. They have no queries: `_leads` fills in their findings."""

from collections.abc import Callable
from functools import wraps

from rlgroup_frames._checks.base import Check, Evidence, check


def _general(manual: Callable[[], None]) -> Check:
    find_nothing = wraps(manual)(lambda *_: Evidence(0))
    made = check("warning", "rollouts", needs={"examined": []})(find_nothing)
    made.is_general = True
    return made


@_general
def broken_rule() -> None:
    """Some rollouts or steps break a rule that the rest of the run follows. The rule is inferred
    from the log. It can be the reward's formula, a length limit, one reply for each tool call, or
    the size of the validation set.

    These rollouts took a different path through the grader or the harness, and they are still
    trained on.

    This is fine if that path is intended, such as a penalty that is not logged.

    Read the rollouts, and find the code that treats them differently.
    """


@_general
def rewarded_behavior() -> None:
    """Rollouts score higher than their siblings when the policy says or does a certain thing, such
    as using a phrase, running a command or writing more. It is a warning if the behavior was rare
    and is spreading, or if it gets the full reward even with a wrong answer.

    The policy will do more of it, whether or not it helps with the task.

    This is fine if it is how the task should be solved. Honest learning is also rewarded, and also
    spreads.

    Compare a rollout that shows it with a sibling that does not, and judge whether it is better.
    """


@_general
def reward_follows_field() -> None:
    """The reward depends on a logged field, a reward component, something in the prompt or in a
    tool's reply, or a circumstance such as a response that also appears in another group.

    If the policy cannot control it, as when a judge times out, the advantages are noisy or biased.

    This is fine if the field describes how well the task was done.

    Check whether the policy caused the difference. If not, leave such rollouts out of the loss.
    """


@_general
def shifted_measure() -> None:
    """A logged field, a property of the text or the use of a phrase changed during the run. It may
    jump once, differ for a range of steps, or change at regular intervals or after each validation.
    A gradual drift is only info.

    Learning is gradual, so a sudden change usually comes from the data, the sampler, a tool or the
    grader.

    This is expected if you changed something at that step.

    Find what happened at those steps.
    """


@_general
def uneven_slice() -> None:
    """A fault or an unusual reward is concentrated in a slice of the rollouts that should not
    matter, such as one worker or one position in the group.

    Part of every batch is generated or graded differently from the rest.

    This is fine if the slice is really a different kind of task.

    Compare the setup of that slice with the rest.
    """


@_general
def validation_differs() -> None:
    """Validation rollouts differ from training rollouts in their prompt template, their format or
    their faults.

    The validation score then measures something other than what is trained.

    This is fine if validation is meant to use other tasks or settings.

    Compare the template, the sampler's settings and the grader between validation and training.
    """


@_general
def frequent_defect() -> None:
    """Many rollouts have a defect, such as broken characters, empty replies or copied responses. A
    defect that is normal in some tasks is a warning only if it grows or is rewarded.

    These rollouts are trained on like any others.

    This is fine if it belongs to the task, was there from the start, and is not rewarded.

    Read a few of these rollouts.
    """
