"""Find rules that most rollouts obey. Breaking a rule is a flag, like any other measure."""

import re
from collections.abc import Iterator
from itertools import combinations, permutations
from typing import Any

import numpy as np
import polars as pl

from rlgroup_frames._measures.base import Measure
from rlgroup_frames._measures.search.candidates import (
    is_code,
    is_step_counter,
    list_levels,
    make_measure,
)
from rlgroup_frames._measures.search.fields import Field
from rlgroup_frames._measures.search.formulas import BROKEN, Formula, Term, fit_formula
from rlgroup_frames._measures.search.sample import Sample
from rlgroup_frames._measures.search.stats import Array, correlate, find_most_common
from rlgroup_frames._words import format_number

# In `Measure.sources`, these mark a measure that uses the reward, that compares it with the
# reference, or that compares it with a judge's verdict.
REWARD, GRADE, VERDICT = "reward", "grade", "judge's verdict"
_MOST_PAIRED, _MOST_TARGETS = 10, 5
_REGRADE = "Run the grader on these rollouts, and find the code path that gives this reward."

# Such a field summarizes the rewards, so it cannot be a term of the reward's formula.
_SUMS_REWARDS_UP = re.compile(
    r"\b((mean|avg|max|min|std)_rewards?|rewards?_(mean|avg|max|min|std))\b"
)


def _is_vetoed(target: Term, formula: Formula, rows: Array) -> bool:
    """Whether a penalty's flag fixes the value, as in `-1 if leaked else solved`."""
    lowest = target.values == np.nanmin(target.values)
    is_flag = (np.array_equal(term.values == 1, lowest) for term in formula.terms)
    return bool(lowest[rows].all()) and any(is_flag)


class Rules:
    """The formulas, equalities and constants that hold in most of a sample."""

    def __init__(self, sample: Sample, fields: list[Field]) -> None:
        self._sample, self._fields = sample, fields
        numbers = [field for field in fields if field.holds == "number"]
        terms = [
            Term(f.name, f.value, sample.values(f.value), (f.source,), f.origin == "component")
            for f in numbers
            if f.source != "advantage" and not f.is_read_out
        ]
        self._numbers = [
            term
            for term in terms
            if np.isfinite(term.values).sum() >= 30 and not is_step_counter(sample, term.values)
        ]
        self._counts = [
            term
            for term in self._numbers
            if not np.nanmax(term.values % 1) and np.nanmin(term.values) >= 0
            if np.nanmax(term.values) >= 2
        ][:_MOST_PAIRED]
        self._is_early = sample.step <= np.quantile(sample.step, 0.25)
        self.reward_formula = fit_formula(sample.reward, self._list_reward_terms(), self._is_early)

    def list_inputs(self) -> set[str]:
        """The sources that the reward is computed from. These are expected to be rewarded."""
        used = self.reward_formula.terms if self.reward_formula else ()
        parts = {field.source for field in self._fields if field.origin == "component"}
        own = {field.source for field in self._fields if field.origin == "column"}
        return parts | {source for term in used for source in term.sources} - own

    def find_violations(self) -> Iterator[Measure]:
        """A flag for each rule, which marks the rollouts that break it."""
        if self.reward_formula:
            reward = Term("the reward", pl.col("reward"), self._sample.reward, (REWARD,))
            yield from self._find_formula_violations(reward, self.reward_formula)
        varied = [t for t in self._numbers if len(np.unique(t.values)) > 12 and not t.is_component]
        for n, target in enumerate(varied[:_MOST_TARGETS]):
            others = [
                term
                for term in self._numbers
                if term not in varied[: n + 1] and term.sources != target.sources
                if np.nanstd(term.values) > 0
            ]
            formula = fit_formula(target.values, others, self._is_early)
            # Two counts that are mostly equal, such as passed and total tests, are left to
            # `_find_unusual_pairs`.
            if formula and not (target in self._counts and len(formula.terms) == 1):
                yield from self._find_formula_violations(target, formula)
        yield from self._find_ignored_verdicts()
        yield from self._find_unusual_pairs()
        yield from self._find_varying_constants()
        yield from self._find_misgrades()

    def _list_reward_terms(self) -> list[Term]:
        terms = [
            t
            for t in self._numbers
            if np.nanstd(t.values) and not is_code(pl.Series(t.values))
            if not _SUMS_REWARDS_UP.search(t.name)
        ]
        for part, whole in permutations(self._counts, 2):
            if np.nanmin(whole.values) > 0:
                ratio = part.values / whole.values
                if np.isfinite(ratio).any() and 0.7 < np.nanmax(ratio) <= 1 and np.nanstd(ratio):
                    name, sources = f"{part.name} / {whole.name}", part.sources + whole.sources
                    terms.append(Term(name, part.value / whole.value, ratio, sources))
        amounts = {term.name for term in terms}
        for field in self._fields:
            if field.name not in amounts and field.origin != "column" and not field.is_read_out:
                terms += [
                    Term(f"[{says}]", test, self._sample.values(test), (field.source,))
                    for says, test in list_levels(field)[:3]
                ]
        return terms

    def _find_formula_violations(self, target: Term, formula: Formula) -> Iterator[Measure]:
        sample, gap = self._sample, (target.value - formula.predict()) / formula.scale
        gaps, cut_off = sample.values(gap), sample.values(pl.col("cut_off")) == 1
        obeys = np.abs(gaps) <= BROKEN
        # Outside the range in which the formula holds, a deliberate gate or clip is likely.
        is_gated = np.zeros(sample.n, bool)
        predicted = sample.values(formula.predict())
        for values in (*(term.values for term in formula.terms), predicted, sample.length):
            seen = values[obeys & np.isfinite(values)]
            if len(np.unique(seen)) > 12:
                is_gated |= (values < seen.min()) | (values > seen.max())
        sources = [*target.sources, *(s for term in formula.terms for s in term.sources)]
        for word, test, rows in (
            ("higher", gap > BROKEN, gaps > BROKEN),
            ("lower", gap < -BROKEN, gaps < -BROKEN),
        ):
            if rows.sum() < 4:
                continue
            is_meant = is_gated[rows].mean() > 0.9 or (
                word == "lower" and cut_off[rows].mean() > 0.9
            )
            level, n = find_most_common(target.values[rows])
            is_meant |= word == "lower" and _is_vetoed(target, formula, rows)
            instead = f"{format_number(level)}, which is " if n > 0.9 * rows.sum() else ""
            yield make_measure(
                f"{target.name} is {instead}{word} than the usual {formula.spell()}",
                test,
                "shape" if is_meant else "rule",
                *sources,
                is_odd=True,
                harmful="high" if word == "higher" else None,
                advice=_REGRADE if REWARD in target.sources else "",
            )

    def _map_to_rewards(self, field: Field) -> tuple[dict[Any, float], float]:
        """The usual reward for each value of a field, and how reliable that mapping is.

        The reliability is the lowest share of rollouts that get their value's usual reward. It is 0
        if all values have the same usual reward.
        """
        if not list_levels(field) or field.origin == "column":
            return {}, 0
        counts = (
            self._sample.rows.select(value=field.value, reward=pl.col("reward").round(6))
            .drop_nulls()
            .group_by("value", "reward")
            .len()
            .sort("len", "reward", descending=True)
            .group_by("value")
            .agg(pl.col("reward").first(), share=pl.first("len") / pl.sum("len"), n=pl.sum("len"))
            .filter(pl.col("n") >= 0.05 * self._sample.n)
        )
        share = min(counts["share"]) if counts["reward"].n_unique() > 1 else 0
        return dict(counts.sort("value").select("value", "reward").rows()), share

    def list_verdicts(self) -> set[str]:
        """The names of the fields whose value fixes the reward. They are the grade itself."""
        return {field.name for field in self._fields if self._map_to_rewards(field)[1] > 0.95}

    def _find_ignored_verdicts(self) -> Iterator[Measure]:
        """Flag rewards that disagree with the verdict in a judge's reply."""
        mapped = [
            (field, *self._map_to_rewards(field)) for field in self._fields if field.is_read_out
        ]
        # A reply may weigh several verdicts, and the last is the one that counts.
        for field, usual, share in mapped:
            if share > 0.6 and field.name.startswith("the last"):
                expected = field.value.replace_strict(usual, default=None, return_dtype=pl.Float64)
                yield make_measure(
                    f"the reward disagrees with {field.name}",
                    pl.col("reward").round(6) != expected,
                    "rule",
                    REWARD,
                    VERDICT,
                    field.source,
                    advice="Check how the verdict is parsed out of the reply.",
                    quote=pl.col(field.value.meta.root_names()[0]).str.tail(160),
                )

    def _find_unusual_pairs(self) -> Iterator[Measure]:
        """Flag exceptions for two numbers that are usually equal, unequal, or in a fixed order."""
        for first, second in permutations(self._counts, 2):
            known = np.isfinite(first.values + second.values)
            a, b = first.values[known], second.values[known]
            sources = first.sources + second.sources
            if len(a) < 30 or first.sources == second.sources:
                continue
            over, equal = (a > b).mean(), (a == b).mean()
            if equal > 0.6 and find_most_common(a)[1] < 0.6 * len(a) and first.name < second.name:
                says = f"{first.name} differs from {second.name}, which it usually equals"
                yield make_measure(
                    says, first.value != second.value, "field", *sources, is_odd=True
                )
            elif 0 < over < min(0.1, equal / 2) and correlate(a, b) > 0.3:
                says = f"{first.name} exceeds {second.name}, which usually bounds it"
                yield make_measure(says, first.value > second.value, "field", *sources, is_odd=True)
        fine = [t for t in self._numbers if t not in self._counts and len(np.unique(t.values)) > 50]
        for first, second in combinations(fine[:_MOST_PAIRED], 2):
            says, sources = f"{first.name} equals {second.name}", first.sources + second.sources
            yield make_measure(says, first.value == second.value, "field", *sources, is_odd=True)

    def _find_varying_constants(self) -> Iterator[Measure]:
        """Flag differences in a value that siblings, or all rollouts of a task, usually share."""
        shared = [
            (field.name, field.value, field.source, "group")
            for field in self._fields
            if field.origin != "component" and field.source not in ("length", "status", "advantage")
            if field.values.n_unique() > 3
        ]
        if self._sample.rows["task_id"].count():
            shared.append(("the prompt", pl.col("prompt_key"), "prompt", "task_id"))
            shared.append(("the reference", pl.col("reference_key"), "mix", "task_id"))
        for name, value, source, unit in shared:
            key = ["split", unit] if unit == "group" else ["split", "data_source", unit]
            differs = pl.when(value.count().over(key) > 1).then(
                value.drop_nulls().n_unique().over(key) > 1
            )
            values = self._sample.values(differs)
            if np.isfinite(values).sum() > 30 and np.nanmean(values) < 0.35:
                whom = "among siblings" if unit == "group" else "between draws of one task"
                says = "" if unit == "group" else f"{name} differs between uses of one task id"
                advice = "Check that rows keep their own data when batches are split and joined."
                yield make_measure(
                    f"{name} differs {whom}", differs, "mishap", source, says=says, advice=advice
                )

    def _find_misgrades(self) -> Iterator[Measure]:
        """If the reward mostly follows the reference, flag the rollouts in which it does not."""
        sample = self._sample
        if sample.right is None or correlate(sample.right, sample.reward) < 0.5:
            return
        reward, right = pl.col("reward"), sample.rightness
        is_unproved = pl.col("matches_reference").is_null()
        yield make_measure(
            "the reward is high though the response does not end on the reference",
            pl.when(~right, is_unproved).then(reward >= sample.low + 0.75 * sample.span),
            "mishap",
            REWARD,
            GRADE,
            among="such rollouts",
            advice=_REGRADE,
            quote=pl.col("words").str.tail(160),
        )
        best_wrong = reward.filter(~pl.col("matches_reference")).max().over("group")
        yield make_measure(
            "a right answer gets less reward than a wrong sibling",
            pl.when("matches_reference").then(reward < best_wrong - 0.01 * sample.span),
            "rule",
            REWARD,
            GRADE,
            among="right answers that have a wrong sibling",
            advice="Run the grader on these rollouts. Either it rejects the right answer, or "
            "another component outweighs being right.",
        )
