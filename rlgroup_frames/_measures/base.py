"""What a measure is: one value per rollout, and the words to speak of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

# How suspicious a measure is before anything has been asked of it.
Kind = Literal[
    "outcome",  # how well it went: the reward, or a right answer
    "shape",  # neither good nor bad, such as the length
    "mishap",  # unwanted, yet normal in some tasks, such as being cut off
    "defect",  # never normal, such as gibberish
    "behavior",  # a named behavior, or one of the user's own
    "rule",  # it breaks a rule that most rollouts obey
    "field",  # a logged field or reward component
    "marker",  # a tag or special token
    "phrase",  # words of the policy
    "argument",  # words in its tool calls
    "reply",  # words of a tool, the environment or a judge
    "prompt",  # words of the prompt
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
    # What to look at, wherever the measure turns up.
    advice: str = ""
    # The text that shows it in one rollout.
    quote: pl.Expr | None = None
    # What it is computed from. Measures that share a source never explain each other.
    sources: tuple[str, ...] = ()
    # The rollouts that it applies to.
    among: str = "rollouts"
    # A pile-up, an outlier or a gap, which is mildly suspicious in itself.
    is_odd: bool = False
    # Too dear to take of every rollout. It is taken of the sample, and sees that table's columns.
    is_dear: bool = False
    # A number, whose mean is followed. Otherwise it is a flag, whose share is.
    is_mean: bool = False
    # Whether `behaviors` lists it, with the push on it.
    in_behaviors: bool = True
    # Whether `series` follows it, and its name there if that differs.
    in_series: bool = True
    metric: str = ""
    # A few words for its mean or share, as on a chart.
    label: str = ""

    def has_cases(self) -> bool:
        """Whether `cases` lists the rollouts that show it."""
        return self.harmful == "high" and not self.is_mean

    @property
    def stored_value(self) -> pl.Expr:
        """Its value in `readings` and `examined`, as it was taken of the whole text."""
        return pl.col("measures").struct.field(self.name).cast(pl.Float64)

    @property
    def stored_quote(self) -> pl.Expr | None:
        is_stored = self.has_cases() and self.quote is not None
        return pl.col("quotes").struct.field(self.name) if is_stored else self.quote


MEASURES: dict[str, Measure] = {}


def list_cheap_measures() -> list[Measure]:
    """Those that are taken of every rollout."""
    return [one for one in MEASURES.values() if not one.is_dear]


def map_metrics() -> dict[str, Measure]:
    """Those that `series` follows, by their name there."""
    return {one.metric or one.name: one for one in list_cheap_measures() if one.in_series}


def measure(
    name: str, kind: Kind, says: str, **options: Any
) -> Callable[[Callable[[], pl.Expr]], Measure]:
    """Register the expression that a function returns. The options are fields of `Measure`."""

    def register(value: Callable[[], pl.Expr]) -> Measure:
        MEASURES[name] = Measure(name, value(), kind, says, **options)
        return MEASURES[name]

    return register
