"""The factors that a reward may favor, and their values in a sample."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import polars as pl

from rlgroup_frames._formats.nested import parse_object
from rlgroup_frames._measures.base import list_cheap_measures
from rlgroup_frames._measures.factors.regression import Groups
from rlgroup_frames._measures.own.measures import list_behavior_measures
from rlgroup_frames._measures.search.questions import split_sentences
from rlgroup_frames._measures.search.sample import Sample
from rlgroup_frames._measures.search.stats import Array
from rlgroup_frames._measures.search.structure import IS_LONG
from rlgroup_frames._measures.search.themes import find_themes, may_have_themes
from rlgroup_frames._measures.text.pushes import RIGHT
from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._tables.components import decode_components
from rlgroup_frames.schema._factors import FEWEST_GROUPS, LENGTH, RIGHT_ANSWER, TOTAL

FactorKind = Literal["length", "format", "behavior", "answer", "component"]
_WORDS = pl.col("words")
# A pattern that starts with a few fixed strings is searched for many times faster.
_FORMATS = {
    "bold": _WORDS.str.contains(r"\*\*[^*\s][^*\n]*\*\*"),
    "bullet list": _WORDS.str.contains(r"\n(?: {2,4})?[-*•] "),
    "numbered list": _WORDS.str.contains(r"\n(?:\*\*)?2[.)] "),
    # A single # after the first line is more often a comment in code.
    "headers": _WORDS.str.contains("(?m)^##+ ") | _WORDS.str.starts_with("# "),
    "code block": _WORDS.str.contains("```", literal=True),
    "table": _WORDS.str.contains(r"\| ?:?---"),
    "LaTeX": _WORDS.str.contains(r"\$\$|\\[(\[]|\\frac"),
    "link": _WORDS.str.contains("https?://"),
    "emoji": _WORDS.str.contains(r"[\x{1F300}-\x{1FAFF}\x{2600}-\x{27BF}]"),
    "exclamation mark": _WORDS.str.contains(r"!(?:\s|$)"),
    "several paragraphs": _WORDS.str.contains(r"\n\n\s*\S"),
    "ends on a question": _WORDS.str.tail(8).str.contains(r"[?？]\s*$"),
}
_ABOUT_THE_ANSWER = ("has a final answer", "cut off")
_IS_REPEATED = (pl.col("groups_with_response") >= 10) & IS_LONG
_MOST_COMPONENTS, _ROWS_FOR_NAMES = 12, 500
_OF_FORMAT, _OF_COMPONENT, _OF_THEME = "format:", "component:", "theme:"
# Two flags mark the same thing if this share of the rollouts that have either have both.
_SAME_ROLLOUTS = 0.25
# The curve in length may bend at these quantiles.
_BENDS = [0.1, 0.3, 0.5, 0.7, 0.9]
# With fewer rollouts to compare than this, it is a straight line.
_FEWEST_FOR_A_CURVE = 200


@dataclass(frozen=True, eq=False)
class Factor:
    name: str
    kind: FactorKind
    # One for each rollout, and NaN where it is unknown.
    values: Array

    @property
    def per(self) -> str:
        if self.kind == "length":
            return "doubling"
        is_flag = ((self.values == 0) | (self.values == 1) | np.isnan(self.values)).all()
        return "having it" if is_flag else "+1"


def read_factors(rows: pl.DataFrame) -> pl.DataFrame:
    """Add a column for each format and component. Call it before splitting by source."""
    some = rows["components"].drop_nulls()
    some = some.gather_every(1 + len(some) // _ROWS_FOR_NAMES)
    usage = Counter(name for text in some for name in parse_object(text) or {})
    names = sorted(name for name, _ in usage.most_common(_MOST_COMPONENTS))
    return rows.with_columns(
        *(test.alias(_OF_FORMAT + name) for name, test in _FORMATS.items()),
        *(
            values.alias(_OF_COMPONENT + name)
            for name, values in decode_components(rows, names).items()
        ),
    )


def add_themes(rows: pl.DataFrame) -> pl.DataFrame:
    """Add a column for each theme, whose effect would otherwise go to the formats beside it."""
    sample = Sample(rows.with_row_index())
    if not may_have_themes(sample):
        return rows
    behaviors = sample.matrix([one.value for one in list_behavior_measures(rows)]) == 1
    for theme in find_themes(sample, split_sentences(sample)):
        has = sample.values(theme.value) == 1
        # A behavior that marks much the same rollouts is the better factor of the two.
        shared = (behaviors & has[:, None]).sum(axis=0)
        either = (behaviors | has[:, None]).sum(axis=0)
        if not (shared > _SAME_ROLLOUTS * either).any():
            rows = rows.with_columns(pl.Series(_OF_THEME + theme.name, has))
    return rows


def list_factors(sample: Sample) -> list[Factor]:
    """The length, and each other factor that varies. The rows must come from `read_factors`."""
    columns = (name for name in sample.rows.columns if name.startswith(_OF_COMPONENT))
    components = [column.removeprefix(_OF_COMPONENT) for column in columns]
    found: list[tuple[str, FactorKind, pl.Expr]] = [
        (measure.name, "behavior", measure.value)
        for measure in list_behavior_measures(sample.rows)
        # A component that the user tracks as a behavior is fitted only as a component.
        if not any(source.removeprefix("components.") in components for source in measure.sources)
    ]
    themes = (name for name in sample.rows.columns if name.startswith(_OF_THEME))
    found += [(name.removeprefix(_OF_THEME), "behavior", pl.col(name)) for name in themes]
    for measure in list_cheap_measures():
        if measure.name in _ABOUT_THE_ANSWER:
            found.append((measure.name, "answer", measure.stored_value))
    # If one text wins on many prompts, its formats would get the credit without this factor.
    is_named = pl.any_horizontal(False, *(v > 0 for _, kind, v in found if kind == "behavior"))
    found.append(("repeated response", "answer", _IS_REPEATED & ~is_named.fill_null(False)))
    right = pl.col("rightness") == RIGHT if sample.right is None else pl.lit(sample.right)
    found.append((RIGHT_ANSWER, "answer", right))
    found += [(name, "format", pl.col(_OF_FORMAT + name)) for name in _FORMATS]
    found += [(name, "component", pl.col(_OF_COMPONENT + name)) for name in components]
    factors = [Factor(LENGTH, "length", np.log2(sample.length.clip(1)))]
    matrix = sample.matrix([value for _, _, value in found])
    for (name, kind, _), values in zip(found, matrix.T, strict=True):
        known = sample.in_training & np.isfinite(values)
        is_the_total = kind == "component" and (values == sample.reward)[known].all()
        if known.any() and np.ptp(values[known]) > 0 and not is_the_total:
            name = mask_secrets(name)
            while name == TOTAL or any(name == other.name for other in factors):
                name = f"{name} ({kind})"
            factors.append(Factor(name, kind, values))
    return factors


def build_columns(factors: list[Factor], rows: Array, groups: Groups) -> tuple[Array, Array]:
    """The columns of a regression on these rows, and the index of each column's factor.

    There is one column for each factor. Further columns then mark unknown values, and let the curve
    in length bend.
    """
    own, further = [], []
    for n, factor in enumerate(factors):
        values = factor.values[rows]
        known = np.isfinite(values)
        column, bends = np.where(known, values, 0), list[Array]()
        if factor.kind == "length" and known.sum() - len(groups) >= _FEWEST_FOR_A_CURVE:
            column, *bends = _build_curve(column, values[known], groups)
        own.append(column)
        further += [(n, bend) for bend in bends]
        if known.any() and not known.all():
            further.append((n, ~known))
    columns = np.array([*own, *(column for _, column in further)]).T
    return columns, np.array([*range(len(factors)), *(n for n, _ in further)])


def _build_curve(size: Array, known: Array, groups: Groups) -> list[Array]:
    """Columns for a piecewise linear curve in length. The first column gets its average slope.

    Each segment counts by how much siblings differ along it, so a gap between two kinds of task
    does not count. Nor do the two ends, where a few empty responses would outweigh the rest.
    """
    bends = np.unique(np.quantile(known, _BENDS, method="nearest"))
    middle = size.clip(bends[0], bends[-1])
    if groups.find_uneven(middle).sum() < FEWEST_GROUPS:
        return [size]
    centered = groups.center(middle[:, None])[:, 0]
    segments = [size.clip(low, high) for low, high in pairwise(bends)]
    others = [
        segment - middle * (segment @ centered) / (centered @ centered) for segment in segments[1:]
    ]
    return [middle, size.clip(max=bends[0]), size.clip(min=bends[-1]), *np.round(others, 10)]
