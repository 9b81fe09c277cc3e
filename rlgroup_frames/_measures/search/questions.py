"""Gather a sample's measures, and ask each of them the five questions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from rlgroup_frames._measures.base import MEASURES, Measure, list_cheap_measures
from rlgroup_frames._measures.own.measures import list_own_measures
from rlgroup_frames._measures.search import candidates
from rlgroup_frames._measures.search.blanks import UNUSABLE
from rlgroup_frames._measures.search.companions import Companion, find_companion
from rlgroup_frames._measures.search.fields import Field, list_fields
from rlgroup_frames._measures.search.matrix import FAULTS, Matrix
from rlgroup_frames._measures.search.phrases import Channel, find_phrases, fit_budget
from rlgroup_frames._measures.search.places import (
    Place,
    Places,
    Slice,
    SplitGap,
    find_fixed_slices,
    find_split_gaps,
    list_slices,
)
from rlgroup_frames._measures.search.rewarded import (
    Decision,
    Effect,
    compute_residual_reward,
    find_decision,
    find_effects,
)
from rlgroup_frames._measures.search.rules import REWARD, Rules
from rlgroup_frames._measures.search.sample import Sample
from rlgroup_frames._measures.search.stats import Array
from rlgroup_frames._measures.search.stock import find_stock_responses
from rlgroup_frames._measures.search.themes import find_themes
from rlgroup_frames._measures.search.timing import Change, find_changes
from rlgroup_frames._measures.text.sentences import Sentences
from rlgroup_frames._measures.threads import map_in_threads

# In `Measure.sources`, this marks a measure that is restricted to one slice.
IN_SLICE = "in a slice"
_CALLS = r'(?s)<tool_call>.*?</tool_call>|(?m)^\{"[^\n]*$'
_PROSE = pl.col("words").str.replace_all(_CALLS, "")
_CHANNELS = [
    Channel("phrase", "the response says", "the response lacks", _PROSE),
    Channel("argument", "a tool call holds", "no tool call holds", pl.col("arguments")),
    Channel(
        "reply", "a reply to the policy says", "no reply to the policy says", pl.col("replies")
    ),
    Channel("prompt", "the prompt says", "the prompt lacks", pl.col("prompt")),
]
_MOST_SLICES, _MOST_SLICED, _MOST_SCREENS = 24, 8, 10
# How many characters of all responses together are split into sentences.
_SENTENCE_BUDGET = 7_000_000


@dataclass(frozen=True, eq=False)
class Answers:
    """What the questions found about one measure. An answer that may be chance is None."""

    inquiry: "Inquiry"
    column: int
    measure: Measure
    is_flag: bool
    # For a flag: the rollouts that have it, their groups, and all that it applies to.
    hits: int
    groups: int
    cases: int
    is_upstream: bool
    # Whether it is the reward, a component of it, or computed from it.
    is_graded: bool
    effect: Effect | None
    change: Change | None
    split_gap: SplitGap | None

    @property
    def share(self) -> float:
        return self.hits / self.cases

    @property
    def least_share(self) -> float:
        """The share minus one standard error."""
        dispersion = max(self.inquiry.matrix.dispersion[self.column], 1)
        return float(self.share - np.sqrt(dispersion * self.share * (1 - self.share) / self.cases))

    @property
    def values(self) -> Array:
        return self.inquiry.matrix.raw[:, self.column]

    @property
    def needs_right_answer(self) -> bool:
        """Whether wrong answers with this flag score low, so the flag alone is not rewarded."""
        sample = self.inquiry.sample
        if sample.right is None:
            return False
        rewards = sample.reward[(self.values == 1) & (sample.right == 0) & sample.is_scored]
        return len(rewards) >= 4 and bool(rewards.mean() < sample.low + 0.1 * sample.span)

    @cached_property
    def decision(self) -> Decision | None:
        can_decide = self.is_flag and not self.is_graded
        return find_decision(self.inquiry.matrix, self.column) if can_decide else None

    @cached_property
    def place(self) -> Place | None:
        return None if IN_SLICE in self.measure.sources else self.inquiry.places.find(self.column)

    @cached_property
    def companion(self) -> Companion | None:
        if not self.is_flag or not (self.measure.kind in FAULTS or self.measure.is_odd):
            return None
        return find_companion(self.inquiry.matrix, self.column, self.inquiry.is_given)


class Inquiry:
    """The measures of one sample, and the questions that are asked of them."""

    def __init__(self, sample: Sample, *, with_rules: bool, whole: "Inquiry | None" = None) -> None:
        """For a data source's sample, `whole` is the inquiry of its whole run."""
        self.sample, self.fields = sample, list_fields(sample.rows)
        self.with_rules = with_rules
        self.rules = Rules(sample, self.fields)
        self._inputs = self.rules.list_inputs()
        slices = list_slices(sample, self.fields, self._inputs, whole.arbitrary if whole else None)
        self.arbitrary: set[str] = {found.source for found in slices if found.is_arbitrary}
        measures = [*self._list_measures(), *find_fixed_slices(sample, slices)]
        measures += self.rules.find_violations() if with_rules else []
        values = sample.matrix([measure.value for measure in measures])
        flags = self._list_screens(measures, values, slices)
        phrases, self._n_phrases = self._find_phrases(flags)
        # Themes and stock responses are slow to find, so a data source reuses its run's.
        self.freely_worded: list[Measure] = whole.freely_worded if whole else self._read_sentences()
        rest = [*self.freely_worded, *self._measure_in_slices(slices)]
        self._slices, self._measures = slices, [*measures, *phrases, *rest]
        self._values = [values, *phrases.values(), sample.matrix([m.value for m in rest])]

    def answer(self, given: list[Measure]) -> list[Answers]:
        """Ask the questions of every measure. `given` are extra flags, such as checks' evidence."""
        values = np.column_stack([self.sample.matrix([m.value for m in given]), *self._values])
        matrix = Matrix(self.sample, [*given, *self._measures], values, self._n_phrases)
        self.matrix, self.places = matrix, Places(matrix, self._slices)
        self.is_given = np.array([measure in given for measure in matrix.measures], bool)
        if not matrix.measures:
            return []
        effects, gaps, changes = find_effects(matrix), find_split_gaps(matrix), find_changes(matrix)
        in_validation = find_changes(matrix, in_validation=True).items()
        changes = {n: change for n, change in in_validation if not matrix.is_worded[n]} | changes
        grades = {
            m.name for m, is_grade in zip(matrix.measures, matrix.is_grade, strict=True) if is_grade
        }
        grades |= {REWARD, "advantage", *self.rules.list_verdicts()}
        answers = []
        for n, measure in enumerate(matrix.measures):
            # A missing component is worth reporting, though its value is expected to be rewarded.
            graded = grades if UNUSABLE in measure.sources else grades | self._inputs
            is_graded = measure.kind == "outcome" or not graded.isdisjoint(
                {measure.name, *measure.sources}
            )
            answers.append(
                Answers(
                    self,
                    n,
                    measure,
                    bool(matrix.is_flag[n]),
                    hits=int(matrix.hits[n]),
                    groups=self.sample.count_groups(matrix.filled[:, n] == 1),
                    cases=int(matrix.cases[n]),
                    is_upstream=bool(matrix.is_upstream[n]),
                    is_graded=is_graded,
                    effect=None if is_graded else effects[n],
                    change=changes.get(n),
                    split_gap=gaps.get(n),
                )
            )
        return answers

    def _list_measures(self) -> Iterator[Measure]:
        sample = self.sample
        # Use the stored values. The sample holds only both ends of each text.
        for cheap in list_cheap_measures():
            yield replace(cheap, value=cheap.stored_value, quote=cheap.stored_quote)
        yield from (measure for measure in MEASURES.values() if measure.is_slow)
        yield from list_own_measures(sample.rows)
        for field in self.fields:
            yield from candidates.measure_field(
                sample, field, is_arbitrary=field.source in self.arbitrary
            )
        yield from candidates.find_oddities(
            "the reward", pl.col("reward"), sample.reward, "outcome", REWARD
        )
        for name, length, source in (
            ("the longest reply's length", pl.col("longest_reply"), "reply length"),
            ("the prompt's length", pl.col("prompt_chars"), "prompt"),
        ):
            yield from candidates.find_oddities(
                name, length, sample.values(length), "shape", source
            )
        yield from candidates.measure_markers(sample)
        yield from candidates.measure_repertoire(sample)

    def _list_screens(
        self, measures: list[Measure], values: Array, slices: list[Slice]
    ) -> list[Array]:
        """The flags that phrases are screened against."""
        sample = self.sample
        flags = [sample.in_validation * 1.0] if sample.has_validation else []
        is_suspect = [m.kind == "rule" or m.is_odd or REWARD in m.sources for m in measures]
        hits, misses = (values == 1).sum(axis=0), (values == 0).sum(axis=0)
        is_flag = hits + misses == np.isfinite(values).sum(axis=0)
        columns = np.flatnonzero(is_suspect & is_flag & (hits >= 10) & (misses >= 10))
        flags += list(values[:, columns[-_MOST_SCREENS:]].T)
        levels = [found for found in slices if found.is_arbitrary and found.is_level]
        return flags + [found.rows * 1.0 for found in levels[:_MOST_SCREENS]]

    def _find_phrases(self, flags: list[Array]) -> tuple[dict[Measure, Array], int]:
        sample, texts = self.sample, [field for field in self.fields if field.holds == "text"]
        logged = [
            Channel(
                "reply", f"{field.name} says", f"{field.name} lacks", field.value, (field.source,)
            )
            for field in texts[:3]
            if field.origin != "column"
        ]
        weights = [compute_residual_reward(sample, length=True, rightness=True)]
        # Siblings share their prompt, so its phrases are screened against whole groups' rewards.
        is_low = np.where(sample.is_scored, sample.reward <= sample.low + 0.1 * sample.span, np.nan)
        channels = [*_CHANNELS, *logged]
        said = [sample.rows.select(channel.text).to_series() for channel in channels]

        def search(n: int) -> tuple[list[tuple[Measure, Array]], int]:
            more = [] if channels[n].kind in ("phrase", "argument") else [is_low]
            return find_phrases(sample, channels[n], said[n], weights, [*flags, *more])

        found = map_in_threads(search, range(len(channels)))
        return dict(pair for pairs, _ in found for pair in pairs), sum(n for _, n in found)

    def _read_sentences(self) -> list[Measure]:
        text = split_sentences(self.sample)
        return [*find_stock_responses(self.sample, text), *find_themes(self.sample, text)]

    def _measure_in_slices(self, slices: list[Slice]) -> Iterator[Measure]:
        """The reward and some fields within each slice, where a change may show more clearly."""
        numbers: list[Field] = [
            field
            for field in self.fields
            if field.holds == "number" and field.origin != "column" and field.values.n_unique() > 16
        ]
        amounts = [("the reward", pl.col("reward"), REWARD)]
        amounts += [(field.name, field.value, field.source) for field in numbers[:_MOST_SLICED]]
        levels = [
            found
            for found in slices
            if found.is_level and found.rows.sum() >= 60
            if found.source not in {*self._inputs, "length", "status", "mix"}
        ]
        for where in levels[:_MOST_SLICES]:
            for name, value, source in amounts:
                yield candidates.make_measure(
                    f"{name} where {where.says}",
                    pl.when(pl.Series(where.rows)).then(value),
                    "outcome" if source == REWARD else "field",
                    source,
                    IN_SLICE,
                    where.source,
                    is_mean=True,
                )


def split_sentences(sample: Sample) -> Sentences:
    return Sentences(fit_budget(sample.rows.select(_PROSE).to_series(), _SENTENCE_BUDGET))
