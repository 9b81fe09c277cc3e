"""Define and register measures. A measure is one value per rollout, and the words for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

# What sort of measure it is. This decides how suspicious it is in itself.
Kind = Literal[
    "outcome",  # how well the rollout did: its reward, or a right answer
    "shape",  # neither good nor bad, such as the length
    "mishap",  # unwanted, yet normal in some tasks, such as being cut off
    "defect",  # never normal, such as gibberish
    "behavior",  # a named behavior, or one of the user's own
    "rule",  # it breaks a rule that most rollouts obey
    "field",  # a logged field or reward component
    "marker",  # a tag or special token
    "phrase",  # words in the response
    "argument",  # words in the policy's tool calls
    "reply",  # words from a tool, the environment or a judge
    "prompt",  # words in the prompt
]


@dataclass(frozen=True, eq=False)
class Measure:
    """A flag or a number for each rollout. It is null where it does not apply."""

    name: str
    value: pl.Expr
    kind: Kind
    # For a flag, a clause that completes "In 12% of rollouts, ...". For a number, a noun phrase.
    says: str
    harmful: Literal["high", "low"] | None = None
    # What the user should do, in any lead about this measure.
    advice: str = ""
    # The log text to quote for a rollout that has the flag.
    quote: pl.Expr | None = None
    # What it is computed from (not a data source). Measures that share a source are related by
    # construction, so one is never reported as the explanation of the other.
    sources: tuple[str, ...] = ()
    # The rollouts that it applies to, as in "In 12% of right answers, ...".
    among: str = "rollouts"
    # Whether it flags a pile-up, an outlier or a missing value. These are mildly suspicious.
    is_odd: bool = False
    # Whether it is too slow for every rollout. If so, it is computed on the sample only, from the
    # columns of `examined`.
    is_slow: bool = False
    # True for a number, whose mean is tracked. False for a flag, whose share is tracked.
    is_mean: bool = False
    # Whether the `behaviors` table lists it.
    in_behaviors: bool = True
    # Whether the `series` table tracks it, and its name there if that differs.
    in_series: bool = True
    metric: str = ""
    # A short name for its mean or share, as on a chart.
    label: str = ""

    def has_cases(self) -> bool:
        """Whether `cases` lists the rollouts that show it."""
        return self.harmful == "high" and not self.is_mean

    @property
    def stored_value(self) -> pl.Expr:
        """Its value as stored in `readings` and `examined`, computed from the uncut text."""
        return pl.col("measures").struct.field(self.name).cast(pl.Float64)

    @property
    def stored_quote(self) -> pl.Expr | None:
        is_stored = self.has_cases() and self.quote is not None
        return pl.col("quotes").struct.field(self.name) if is_stored else self.quote


MEASURES: dict[str, Measure] = {}


def list_cheap_measures() -> list[Measure]:
    """The measures that are computed for every rollout."""
    return [one for one in MEASURES.values() if not one.is_slow]


def map_metrics() -> dict[str, Measure]:
    """The measures that `series` tracks, by their name in that table."""
    return {one.metric or one.name: one for one in list_cheap_measures() if one.in_series}


def measure(
    name: str, kind: Kind, says: str, **options: Any
) -> Callable[[Callable[[], pl.Expr]], Measure]:
    """Register the expression that a function returns. The options are fields of `Measure`."""

    def register(value: Callable[[], pl.Expr]) -> Measure:
        MEASURES[name] = Measure(name, value(), kind, says, **options)
        return MEASURES[name]

    return register
