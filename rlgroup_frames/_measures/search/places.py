"""Questions 3 and 4: in which slice is a measure concentrated, and does validation differ?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from rlgroup_frames._measures.base import Measure
from rlgroup_frames._measures.search.candidates import is_clock, list_levels, make_measure
from rlgroup_frames._measures.search.fields import Field
from rlgroup_frames._measures.search.matrix import FAULTS, Matrix
from rlgroup_frames._measures.search.sample import Sample
from rlgroup_frames._measures.search.stats import (
    Array,
    average,
    compare_shares,
    correlate,
    find_critical_z,
)
from rlgroup_frames._words import format_number

_QUANTILES = np.linspace(0.05, 0.95, 19)
POSITION = "place in the group"


@dataclass(frozen=True, eq=False)
class Slice:
    """The rollouts that meet one condition."""

    says: str
    source: str
    rows: Array
    is_level: bool = False
    # Whether the condition should not affect rollouts. A worker id should not, but a topic may.
    is_arbitrary: bool = False
    # The rollouts in which the field has a value. None means all.
    known: Array | None = None


@dataclass(frozen=True)
class Place:
    """The slice in which a measure stands out, with its mean inside and outside."""

    where: Slice
    # Whether the slice was fixed before the policy wrote.
    is_upstream: bool
    inside: float
    outside: float
    # How far apart those are, from 0 to 1.
    size: float


@dataclass(frozen=True)
class SplitGap:
    validation: float
    training: float
    # How much higher validation is, from -1 to 1.
    size: float


def list_slices(
    sample: Sample, fields: list[Field], inputs: set[str], arbitrary: set[str] | None
) -> list[Slice]:
    """The slices of a sample: by each value of a label, and by thresholds on each number.

    `inputs` are the sources that the reward is computed from. `arbitrary` are the sources that
    should not affect rollouts, if the whole run's sample has already shown that.
    """
    slices = []
    numbers = {
        "the response's length": ("length", sample.length),
        "the prompt's length": ("prompt", sample.values(pl.col("prompt_chars"))),
    }
    for field in fields:
        if field.holds == "number" and is_clock(sample, sample.values(field.value)):
            continue
        levels = list_levels(field)
        rows = sample.matrix([test for _, test in levels]).T == 1 if levels else []
        is_own = field.origin == "extra" and field.source not in inputs
        is_own &= len(levels) > 1 and not field.is_read_out
        is_arbitrary = is_own and (
            _is_arbitrary(sample, rows) if arbitrary is None else field.source in arbitrary
        )
        known = field.values.is_not_null().to_numpy()
        slices += [
            Slice(says, field.source, inside, True, is_arbitrary, known)
            for (says, _), inside in zip(levels, rows, strict=True)
        ]
        is_amount = field.holds == "number" and field.values.n_unique() > 3
        if is_amount and field.source not in {*inputs, "length", "advantage"}:
            numbers[field.name] = field.source, sample.values(field.value)
    if sample.has_siblings:
        numbers[f"the {POSITION}"] = POSITION, sample.values(pl.col("place") + 1)
    for name, (source, values) in numbers.items():
        slices += _cut(name, source, values)
    return [one for one in slices if 8 <= one.rows.sum() <= 0.7 * sample.n]


def _cut(name: str, source: str, values: Array) -> Iterator[Slice]:
    known, is_position = values[np.isfinite(values)], source == POSITION
    edges = np.unique(known)
    if len(edges) > 24:
        edges = np.unique(np.quantile(known, _QUANTILES, method="nearest"))
    for edge in edges:
        for words, rows in (("or more", values >= edge), ("or less", values <= edge)):
            says = f"{name} is {format_number(edge)} {words}"
            yield Slice(says, source, rows, False, is_position, np.isfinite(values))


def _is_arbitrary(sample: Sample, levels: Array) -> bool:
    """Whether a label behaves like a worker id.

    Its values must be evenly used, must not depend on the task, and most must get similar rewards.
    """
    sizes = levels.sum(axis=1)
    if sizes.min() < max(8, 0.45 * sizes.max()) or sizes.sum() < 0.9 * sample.in_training.sum():
        return False
    label = levels.argmax(axis=0)
    # A count of something in the response correlates with its length. A worker id does not.
    if sum(abs(correlate(rows * 1.0, sample.length)) > 0.15 for rows in levels) > len(levels) / 3:
        return False
    # Compare how often two rollouts of one task share a label with how often any two do.
    pairs = np.unique(sample.task * len(levels) + label, return_counts=True)[1]
    task_sizes = np.bincount(sample.task)
    within = (pairs * (pairs - 1)).sum() / max((task_sizes * (task_sizes - 1)).sum(), 1)
    differs_in_groups = np.abs(sample.center(label.astype(float))).max() > 0 and sample.has_siblings
    by_chance = ((sizes / sizes.sum()) ** 2).sum()
    if within > (1 + by_chance) / 2 and _is_predicted_by_prompts(sample, levels):
        return False
    means = np.array([average(sample.reward[rows]) for rows in levels])
    samples = sizes if differs_in_groups else np.array([sample.count_groups(r) for r in levels])
    deviation = np.nanstd(sample.reward) if sample.is_scored.any() else 0
    if len(levels) == 2:
        # A label with two values may describe the response, so its rewards must be close.
        return bool(differs_in_groups and np.ptp(means) < 0.5 * deviation)
    return bool(
        (np.abs(means - np.median(means)) <= 3 * deviation / np.sqrt(samples)).mean() > 0.55
    )


def _is_predicted_by_prompts(sample: Sample, levels: Array) -> bool:
    """Whether some word in the prompts predicts the label, as it would for a topic."""
    firsts = np.unique(sample.task, return_index=True)[1][:600]
    words = (
        sample.rows[firsts]
        .select(word=pl.col("prompt").str.tail(600).str.extract_all(r"\w{3,}").list.unique())
        .with_columns(label=pl.Series(levels.argmax(axis=0)[firsts]))
        .with_columns(size=pl.len().over("label"))
        .explode("word", empty_as_null=False)
        .drop_nulls()
        .group_by("word", "label", "size")
        .len("inside")
        .with_columns(everywhere=pl.col("inside").sum().over("word"))
    )
    if words.is_empty() or len(firsts) < 15 * len(levels):
        return True  # without enough prompts, a topic cannot be ruled out
    inside, size, everywhere = (words[n].to_numpy() * 1.0 for n in ("inside", "size", "everywhere"))
    return bool(compare_shares(inside, size, everywhere - inside, len(firsts) - size).max() > 5)


def _is_of_the_task(sample: Sample, slices: list[Slice]) -> Array:
    """For each slice, whether siblings share it."""
    rows = np.array([one.rows for one in slices], np.float32).reshape(-1, sample.n)
    varies = (sample.center(rows.T) ** 2).sum(axis=0) > 0.02 * rows.var(axis=1) * sample.n
    is_given = np.array([one.source in ("mix", "prompt") for one in slices], bool)
    return is_given | (~varies & sample.has_siblings)


def find_fixed_slices(sample: Sample, slices: list[Slice]) -> Iterator[Measure]:
    """Flag the largest kind of task that always fails, and the largest that always succeeds.

    A kind of task is one slice that siblings share, or the overlap of two.
    """
    slices = [
        one for one, shared in zip(slices, _is_of_the_task(sample, slices), strict=True) if shared
    ]
    if not slices:
        return
    rows = np.array([one.rows for one in slices], np.float32)
    sizes = rows @ rows.T
    for level in (sample.low, sample.high):
        is_at = sample.reward == level
        at_level = (rows * is_at) @ rows.T
        # Prefer one condition, unless two cover clearly more rollouts.
        score = sizes * (at_level > 0.985 * sizes) * np.where(np.eye(len(rows)), 1, 0.8)
        first, second = (slices[n] for n in np.unravel_index(score.argmax(), score.shape))
        both = first.rows & second.rows
        # Among so many slices, some contain only easy or only hard tasks by chance.
        chance = np.sqrt(is_at.mean()) ** len(np.unique(sample.task[both]))
        if score.any() and chance * score.size < 0.01:
            says = " and ".join(dict.fromkeys([first.says, second.says]))
            known = [pl.Series(one.known) for one in (first, second) if one.known is not None]
            value = pl.when(pl.lit(True), *known).then(pl.Series(both))
            yield make_measure(says, value, "field", "fixed slice", first.source, second.source)


class Places:
    """Finds the slice in which a measure is most concentrated."""

    def __init__(self, matrix: Matrix, slices: list[Slice]) -> None:
        self._matrix, self._slices, sample = matrix, slices, matrix.sample
        self._rows = np.array([s.rows for s in slices], np.float32).reshape(-1, sample.n)
        self._sources = np.array([s.source for s in slices], str)
        self._is_level = np.array([s.is_level for s in slices], bool)
        self._is_arbitrary = np.array([s.is_arbitrary for s in slices], bool)
        self._is_upstream = self._is_arbitrary | _is_of_the_task(sample, slices)
        # A measure that occurs mostly in validation is examined there.
        in_training = sample.in_training @ matrix.filled > 0.3 * matrix.hits
        self._used = np.where(
            in_training, sample.in_training[:, None], sample.in_validation[:, None]
        )
        filled, known = matrix.filled * self._used, matrix.known * self._used
        self._hits, self._cases = self._rows @ filled, self._rows @ known
        self._other_hits = filled.sum(axis=0) - self._hits
        self._other_cases = known.sum(axis=0) - self._cases

    def find(self, column: int) -> Place | None:
        matrix, measure = self._matrix, self._matrix.measures[column]
        hits, cases = self._hits[:, column], self._cases[:, column]
        other_hits, other_cases = self._other_hits[:, column], self._other_cases[:, column]
        inside, outside = hits / np.maximum(cases, 1), other_hits / np.maximum(other_cases, 1)
        z = compare_shares(hits, cases, other_hits, other_cases)
        z /= np.sqrt(max(matrix.dispersion[column], 1e-6))
        fits = (z > find_critical_z(20 * len(z))) & (np.minimum(cases, other_cases) >= 8)
        fits &= ~np.isin(self._sources, measure.sources)
        is_length = self._sources == "length"
        # A slice by something that the policy did is a companion (question 5), and not a place.
        fits &= self._is_upstream | is_length
        if measure.kind not in ("rule", "field") or "turns" in measure.sources:
            fits &= ~is_length  # measures of the text naturally follow its length
        if matrix.is_flag[column] and measure.kind != "outcome":
            held = hits / np.maximum(hits + other_hits, 1e-9)
            is_dense = self._is_upstream & (inside > 6 * outside) & (held > 0.4)
            fits &= (inside > (2.5 if measure.is_odd else 3) * outside) & ((held >= 0.7) | is_dense)
            # A slice with nearly the same rollouts as the flag only restates it.
            fits &= self._is_upstream | (np.minimum(inside, held) < 0.9)
        else:
            may_matter = self._is_arbitrary | (is_length & (measure.kind == "field"))
            if measure.name == "reward":
                may_matter |= self._is_upstream & self._is_level
            fits &= may_matter & (np.abs(inside - outside) > 0.15)
        if matrix.is_worded[column] or (matrix.is_upstream[column] and measure.kind not in FAULTS):
            fits &= self._is_arbitrary
        if not fits.any():
            return None
        best = int((z * fits * (1 + 0.3 * self._is_upstream + 0.2 * self._is_arbitrary)).argmax())
        where, raw, used = self._slices[best], matrix.raw[:, column], self._used[:, column]
        means = average(raw[where.rows & used]), average(raw[~where.rows & used])
        size = float(abs(inside[best] - outside[best]))
        return Place(where, bool(self._is_upstream[best]), *means, size)


def find_split_gaps(matrix: Matrix) -> dict[int, SplitGap]:
    """The measures that differ in validation, by column.

    Validation repeats the same tasks, so tasks are the independent samples.
    """
    sample = matrix.sample
    if not sample.has_validation:
        return {}
    hits, cases = sample.in_validation @ matrix.filled, sample.in_validation @ matrix.known
    other_hits, other_cases = matrix.hits - hits, matrix.cases - cases
    z = compare_shares(hits, cases, other_hits, other_cases) / np.sqrt(
        matrix.task_dispersion + 1e-9
    )
    sizes = hits / np.maximum(cases, 1) - other_hits / np.maximum(other_cases, 1)
    least = np.select([np.isin(matrix.kinds, FAULTS), matrix.kinds == "prompt"], [0.1, 0.85], 0.25)
    is_sure = (z > matrix.least_z) & (np.abs(sizes) > least) & (np.minimum(cases, other_cases) >= 8)
    return {
        int(column): SplitGap(
            average(matrix.raw[sample.in_validation, column]),
            average(matrix.raw[sample.in_training, column]),
            float(sizes[column]),
        )
        for column in np.flatnonzero(is_sure)
    }
