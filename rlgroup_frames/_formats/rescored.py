"""Rollouts that `rescore` has graded anew. They exist only in a store, and are never parsed."""

from pathlib import PurePath

from rlgroup_frames._formats.base import Format
from rlgroup_frames._io.records import Record
from rlgroup_frames.schema._quirks import Quirk

# These say what the trainer did, and not how its log is read, so a new grader leaves them true.
LASTING_QUIRKS = (
    Quirk.LOGS_EVENTS,
    Quirk.GROUPS_LIKE_US,
    Quirk.CUTS_PROMPT_BY_ROLE,
    Quirk.SPLITS_KEYED_APART,
    Quirk.FILLS_MISSING_REWARD,
    Quirk.FIXED_POLICY_VERSION,
    Quirk.EVALUATION,
    Quirk.EVALUATION_OVERWRITES,
)


class Rescored(Format):
    name = "rescored"
    quirks = (Quirk.RESCORED,)

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        return False
