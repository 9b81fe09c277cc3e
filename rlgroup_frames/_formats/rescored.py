"""Rollouts that `rescore` has graded anew. They exist only in a store, and are never parsed."""

from pathlib import PurePath

from rlgroup_frames._formats.base import Format, Trait
from rlgroup_frames._io.records import Record


class Rescored(Format):
    name = "rescored"
    traits = (Trait.RESCORED,)

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        return False
