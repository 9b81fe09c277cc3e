"""A lead: one thing worth reading about one run."""

import msgspec

from rlgroup_frames._checks.results import Example
from rlgroup_frames._settings import Severity


class Lead(msgspec.Struct, kw_only=True):
    run_id: str | None
    # 1 comes first in its run.
    rank: int = 0
    severity: Severity
    check: str
    measure: str | None = None
    # One plain sentence. Log text in it stands between double quotes.
    sentence: str
    # Where and since when, in whole sentences.
    context: str = ""
    # Log text that shows it.
    quote: str = ""
    advice: str
    onset_step: int | None = None
    # The rollouts that it concerns.
    count: int = 0
    # Set if it sits in one split or data source.
    split: str | None = None
    data_source: str | None = None
    # The checks whose findings are folded under it.
    explains: list[str] = []
    examples: list[Example] = []

    @property
    def message(self) -> str:
        quote = f"Example: {self.quote}" if self.quote else ""
        return " ".join(filter(None, [self.sentence, self.context, quote]))
