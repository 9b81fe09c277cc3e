"""The format of rollouts that `rescore` has graded again. It exists only in a store."""

from pathlib import PurePath

from rlgroup_frames._formats.base import Format
from rlgroup_frames._io.records import Record
from rlgroup_frames.schema._quirks import Quirk

# These quirks describe the trainer, not the layout of its log, so they still hold after rescoring.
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
