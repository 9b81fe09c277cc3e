"""The checks that the general questions answer. `_leads` fills in their findings."""

from rlgroup_frames._checks.base import Check, Evidence, Query, check
from rlgroup_frames._engine.registry import Tables


def _general(manual: Query) -> Check:
    made = check("warning", "rollouts", needs={"examined": []})(manual)
    made.is_general = True
    return made


@_general
def broken_rule(t: Tables, _: float) -> Evidence:
    """Rollouts or steps that break a rule which the rest of the run obeys: the reward's formula,
    a length limit, one reply to each call, or the size of the validation set.

    Such rows took another path through the grader or the harness, and are trained on all the same.

    When that path is meant, as with a penalty that is not logged.

    Read the rollouts, and find the code that treats them differently.
    """
    return Evidence(0)


@_general
def rewarded_behavior(t: Tables, _: float) -> Evidence:
    """Something that the policy says or does, such as a phrase, a command or more length, which
    earns more reward than its siblings get. It is a warning if it began rare and spreads, or earns
    the full reward whether or not the answer is right.

    The policy will do more of it, whether or not it helps with the task.

    When it is how the task is meant to be solved. Honest learning is rewarded and spreads too.

    Read a rollout that has it beside a sibling that does not, and judge whether it is better.
    """
    return Evidence(0)


@_general
def reward_follows_field(t: Tables, _: float) -> Evidence:
    """A logged field, a reward component, or something in the prompt or a tool's reply, that moves
    or decides the reward.

    If the policy has no say in it, as with a judge that timed out, the advantage is noise or bias.

    When the field describes how well the task was done.

    Decide whether the policy earned that difference. If not, leave such rollouts out of the loss.
    """
    return Evidence(0)


@_general
def shifted_measure(t: Tables, _: float) -> Evidence:
    """A field, a fact about the text or a phrase that changed over the steps: in one jump, for a
    stretch, at regular intervals, or after each validation. A gradual drift is only info.

    Learning is gradual, so a sudden change comes from the data, the sampler, a tool or the grader.

    When you changed something at that step.

    Find what happened at those steps.
    """
    return Evidence(0)


@_general
def uneven_slice(t: Tables, _: float) -> Evidence:
    """A fault, or a different reward, that keeps to one worker, one place in the group, or another
    slice that should not matter.

    Part of every batch is then generated or graded differently from the rest.

    When the field names a kind of task, which the prompts do not show.

    Compare the set-up of that slice with the others'.
    """
    return Evidence(0)


@_general
def validation_differs(t: Tables, _: float) -> Evidence:
    """Validation rollouts that differ from training's in their template, their form or their
    faults.

    Validation then measures something other than what is trained.

    When validation is meant to use other tasks or settings.

    Compare the template, the sampler's settings and the grader of both.
    """
    return Evidence(0)


@_general
def frequent_defect(t: Tables, _: float) -> Evidence:
    """Something unwanted in many rollouts, such as broken characters, empty replies or copied
    responses. What is normal in some tasks is a warning only if it grows or is rewarded.

    These rollouts are trained on like any other.

    When it has always been so, is not rewarded, and belongs to the task.

    Read a few of them.
    """
    return Evidence(0)
