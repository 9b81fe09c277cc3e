"""Declares a lead, which is one item in a run's ranked list, and the reasons for one."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from rlgroup_frames._checks.results import Example
from rlgroup_frames._settings import Severity

# How common a measure is, whether it is rewarded, when it changed, where it is concentrated, and
# whether validation differs from training.
Question = Literal["level", "reward", "change", "place", "split"]


@dataclass(frozen=True)
class Reason:
    """An answer that makes a measure worth reading about. More points rank higher."""

    question: Question
    points: float
    warns: bool = False


class Lead(msgspec.Struct, kw_only=True):
    run_id: str | None
    # 1 comes first in its run.
    rank: int = 0
    severity: Severity
    check: str
    measure: str | None = None
    # The main claim. Log text in it is in double quotes, so that alerts can remove it.
    sentence: str
    # Where and since when, in whole sentences.
    context: str = ""
    # Log text that shows it.
    quote: str = ""
    advice: str
    onset_step: int | None = None
    # The number of rollouts that it affects.
    count: int = 0
    # Set if it affects only one split or data source.
    split: str | None = None
    data_source: str | None = None
    # The checks whose findings are its symptoms.
    explains: list[str] = []
    examples: list[Example] = []

    @property
    def message(self) -> str:
        quote = f"Example: {self.quote}" if self.quote else ""
        return " ".join(filter(None, [self.sentence, self.context, quote]))
