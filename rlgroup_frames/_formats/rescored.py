"""Rollouts that `rescore` has graded anew. They exist only in a store, and are never parsed."""

from pathlib import PurePath

from rlgroup_frames._formats.base import Format, Trait
from rlgroup_frames._io.records import Record

# These say what the trainer did, and not how its log is read, so a new grader leaves them true.
LASTING_TRAITS = (
    Trait.LOGS_EVENTS,
    Trait.GROUPS_LIKE_US,
    Trait.CUTS_PROMPT_BY_ROLE,
    Trait.SPLITS_KEYED_APART,
    Trait.FILLS_MISSING_REWARD,
    Trait.FIXED_POLICY_VERSION,
    Trait.EVALUATION,
    Trait.EVALUATION_OVERWRITES,
)


class Rescored(Format):
    name = "rescored"
    traits = (Trait.RESCORED,)

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        return False
