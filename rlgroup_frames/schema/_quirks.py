"""The properties of a log format that change how its rows are interpreted."""

from enum import StrEnum, auto


class Quirk(StrEnum):
    """Code outside `_formats` asks for these, never for a format's name."""

    # A rollout may be logged under several steps, or in several files.
    CROSSES_STEPS = auto()
    # A file may repeat the previous step's batch, which then counts once.
    REPEATS_BATCHES = auto()
    # The log has an event for each model call, and no row for each rollout.
    LOGS_EVENTS = auto()
    # The trainer always logs advantages, so all-zero ones are worth replaying too.
    LOGS_ADVANTAGES = auto()
    # The log has the reward's components but not their weighted sum.
    NO_TOTAL_REWARD = auto()
    # Each file numbers its tasks and groups from the start.
    NUMBERS_BY_FILE = auto()
    # A group is a block of consecutive rows.
    GROUPS_BY_POSITION = auto()
    # The trainer logs no group id, but is known to group rollouts as we do.
    GROUPS_LIKE_US = auto()
    # Some versions of the trainer take the prompt to be all user and system messages.
    CUTS_PROMPT_BY_ROLE = auto()
    # Training prompts are logged as tokens and validation prompts as text, so no key matches.
    SPLITS_KEYED_APART = auto()
    # The trainer gives 0 to a rollout without a reward.
    FILLS_MISSING_REWARD = auto()
    # The trainer may leave the policy's version at 0 throughout.
    FIXED_POLICY_VERSION = auto()
    # The user's own log. Its fields are guessed, and its file names identify the runs.
    HOME_MADE = auto()
    # The user's grader adds fields to the rows, and one of them may be worth suggesting.
    HAS_USER_FIELDS = auto()
    # People also write this layout by hand, so any number in a file's path may be its step.
    STEP_IN_ANY_NAME = auto()
    # The rewards are those of `rescore`, so the logs can no longer give these rows.
    RESCORED = auto()
    # Nothing was trained on these rollouts, so their split is `validation` unless they name one.
    EVALUATION = auto()
    # The log holds only some rollouts of each group, so no group can be judged as a whole.
    SAMPLED = auto()
    # An evaluation takes the place of some or all of its step's training rollouts.
    EVALUATION_OVERWRITES = auto()
