"""The `reward_factors` table: a fit of each run's total reward, and of each component."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl

from rlgroup_frames._engine.registry import Tables, run_table
from rlgroup_frames._measures.factors.candidates import (
    Factor,
    add_themes,
    build_columns,
    list_factors,
    read_factors,
)
from rlgroup_frames._measures.factors.regression import (
    Groups,
    Regression,
    predict_held_out,
)
from rlgroup_frames._measures.factors.trends import Trend, find_trend
from rlgroup_frames._measures.search.sample import (
    FEWEST_ROLLOUTS,
    Sample,
    find_large_sources,
    load_rows,
)
from rlgroup_frames._measures.search.stats import Array
from rlgroup_frames._words import list_some, pluralize
from rlgroup_frames.schema._factors import FEWEST_GROUPS, LENGTH, REWARD_FACTORS, TOTAL
from rlgroup_frames.schema._reward_names import OUTCOME

Row = dict[str, Any]
_TOO_SMALL = (
    f"A fit needs {FEWEST_ROLLOUTS} scored rollouts, in {FEWEST_GROUPS} groups of two or more."
)


@run_table(["examined", "group_facts", "steps", "own_marks"], cached=True, version=3)
def reward_factors(t: Tables) -> pl.DataFrame:
    sizes = t["steps"].group_by("run_id").agg(pl.col("n_rollouts", "n_groups").sum())
    found: list[Row] = []
    for run_id, n_rollouts, n_groups in sizes.sort("run_id").collect().rows():
        is_large = n_rollouts >= FEWEST_ROLLOUTS and n_groups >= FEWEST_GROUPS
        if not is_large or (rows := load_rows(t, run_id)).is_empty():
            found.append({"run_id": run_id, **_explain_no_fit(_TOO_SMALL)})
            continue
        rows = read_factors(add_themes(rows))
        for source in [None, *find_large_sources(rows)]:
            sample = Sample(rows if source is None else rows.filter(data_source=source))
            about = {"run_id": run_id, "data_source": source, "is_sampled": len(rows) < n_rollouts}
            found += [about | row for row in _fit_sample(sample)]
    return pl.DataFrame(found, REWARD_FACTORS.schema)


def _explain_no_fit(note: str, target: str = TOTAL) -> Row:
    """The one row of a target that cannot be fitted."""
    return _name_row(LENGTH, target) | {"kind": "length", "per": "doubling", "note": note}


def _name_row(factor: str, target: str) -> Row:
    name = factor if target == TOTAL else f"{factor} on {target}"
    return {"name": name, "factor": factor, "target": target}


def _fit_sample(sample: Sample) -> Iterator[Row]:
    factors = list_factors(sample)
    components = [factor for factor in factors if factor.kind == "component"]
    # Components that add up to the total would leave the other factors nothing to explain.
    others = [factor for factor in factors if factor.kind != "component"]
    fitter = _Fitter(sample, others)
    total = fitter.fit(TOTAL, sample.reward)
    if total[0].get("effect") is not None and not sample.rows["words"].count():
        lack = "The log has no text, so format and named behaviors are not held fixed."
        total[0]["note"] = _join_notes(lack, total[0]["note"])
    weights = []
    if components and total[0].get("n_rollouts"):
        # A component often is the answer check itself, so the answer factors are left out here.
        with_components = _Fitter(sample, [factor for factor in factors if factor.kind != "answer"])
        fitted = with_components.fit(TOTAL, sample.reward)
        shared = {"surface_share": total[0]["surface_share"]}
        weights = [row | shared for row in fitted if row["kind"] == "component"]
    overall = find_trend(sample, sample.reward)
    yield from (row | _list_ends(overall) for row in [*total, *weights])
    rewarded = {row["factor"]: row["kind"] for row in [*total, *weights] if row.get("low", 0) > 0}
    for component in components:
        rows, trend = (
            fitter.fit(component.name, component.values),
            find_trend(sample, component.values),
        )
        # A fall matters only in a component that is rewarded, and not in a cost or a count.
        is_merit = component.name in rewarded or OUTCOME.search(component.name) is not None
        traded = [
            row
            for row in rows
            if is_merit
            and row.get("high", 0) < 0
            and rewarded.get(row["factor"], "answer") != "answer"
        ]
        about = _list_ends(trend)
        if overall and trend:
            # A trade among siblings predicts this fall, so one one-sided test is enough.
            falls = trend.is_falling(0.05 if traded else 0.025 / len(components))
            about["target_falls"] = is_merit and falls and overall.is_rising(0.025)
        yield from (row | about | {"is_trade": row in traded} for row in rows)


def _list_ends(trend: Trend | None) -> Row:
    return {"target_start": trend.start, "target_end": trend.end} if trend else {}


class _Design:
    """The factors of some rollouts that have siblings, ready to be fitted."""

    def __init__(self, sample: Sample, factors: list[Factor], rows: Array) -> None:
        self.rows, self.groups = rows, Groups(sample.group[rows])
        columns, self.owners = build_columns(factors, rows, self.groups)
        own = np.array([factor.values[rows] for factor in factors]).T
        self.n_uneven = self.groups.find_uneven(own).sum(axis=0)
        columns = self.groups.center(columns)
        self.regression = Regression(columns, self.groups)
        # Identical factors split their effect evenly, so only their joint effect is known.
        self.identical = [[n] for n in range(len(factors))]
        for n, k in np.argwhere(self.regression.entangled[: len(factors), : len(factors)]):
            if k != n and (columns[:, k] == columns[:, n]).all():
                self.identical[n].append(k)
        is_surface = np.array([factor.kind in ("length", "format") for factor in factors])
        self.surface = columns[:, is_surface[self.owners]]

    def center(self, values: Array) -> Array:
        """Center this design's rows. `values` has an entry for each rollout of the sample."""
        return self.groups.center(values[self.rows, None])[:, 0]


class _Fitter:
    """Fits one list of factors to several targets, which mostly score the same rollouts."""

    def __init__(self, sample: Sample, factors: list[Factor]) -> None:
        self._sample, self._factors = sample, factors
        self._designs: dict[bytes, _Design] = {}
        # The rollouts in which each behavior or component is measured, most complete first.
        measured = {
            n: np.isfinite(factor.values)
            for n, factor in enumerate(factors)
            if factor.kind in ("behavior", "component")
        }
        self._measured = dict(sorted(measured.items(), key=lambda item: -item[1].sum()))

    def fit(self, target: str, values: Array) -> list[Row]:
        tried: dict[bytes, _Design | str] = {}

        def design_on(rows: Array) -> _Design | str:
            if (key := rows.tobytes()) not in tried:
                tried[key] = self._make_design(rows, target, values)
            return tried[key]

        whole = design_on(self._sample.in_training & np.isfinite(values))
        if isinstance(whole, str):
            return [_explain_no_fit(whole, target)]
        centered = whole.center(values)
        is_uneven = whole.groups.find_uneven(values[whole.rows])
        about = {
            "n_rollouts": len(centered),
            "spread": float(np.sqrt(centered @ centered / (len(centered) - len(whole.groups)))),
            "surface_share": predict_held_out(whole.surface, centered, whole.groups, is_uneven)
            if whole.surface.any()
            else None,
        }
        chosen = [self._choose_design(n, whole, design_on) for n in range(len(self._factors))]
        usable = [design for design in chosen if isinstance(design, _Design)]
        estimates = {design: design.regression.fit(design.center(values)) for design in set(usable)}
        found = []
        for n, (factor, design) in enumerate(zip(self._factors, chosen, strict=True)):
            row = about | _name_row(factor.name, target) | {"kind": factor.kind, "per": factor.per}
            if isinstance(design, str):
                found.append(row | {"n_groups": int(whole.n_uneven[n]), "note": design})
                continue
            identical = design.identical[n]
            effect = len(identical) * float(estimates[design].effect[n])
            margin = len(identical) * estimates[design].find_margin(n, len(usable))
            row |= {"effect": effect, "low": effect - margin, "high": effect + margin}
            row |= {
                "n_groups": int(design.n_uneven[n]),
                "note": self._write_caveats(n, design, whole),
            }
            found.append(row)
        return found

    def _make_design(self, rows: Array, target: str, values: Array) -> _Design | str:
        """The design on those of the rows that have siblings, or a note on why there is none."""
        sample = self._sample
        rows = rows & (np.bincount(sample.group, rows)[sample.group] > 1)
        if rows.sum() < FEWEST_ROLLOUTS or sample.count_groups(rows) < FEWEST_GROUPS:
            return _TOO_SMALL
        if (key := rows.tobytes()) not in self._designs:
            self._designs[key] = _Design(sample, self._factors, rows)
        design = self._designs[key]
        if (n_uneven := design.groups.find_uneven(values[rows]).sum()) < FEWEST_GROUPS:
            return _explain_too_few(f"their {target}", n_uneven)
        if design.regression.free_rows < design.regression.rank:
            return f"{rows.sum()} rollouts are too few for {len(self._factors)} factors."
        return design

    def _choose_design(
        self, n: int, whole: _Design, design_on: Callable[[Array], _Design | str]
    ) -> _Design | str:
        """Choose the rollouts on which to fit factor `n`, or give a note on why it cannot be.

        They must have a value for this factor, and for as many others as possible. Where a factor
        is not measured, its effect is credited to whatever correlates with it.
        """

        def narrow(design: _Design, rows: Array) -> _Design | str:
            found = design if rows[design.rows].all() else design_on(design.rows & rows)
            return found if isinstance(found, str) else self._find_obstacle(found, n) or found

        if whole.n_uneven[n] < FEWEST_GROUPS and (obstacle := self._find_obstacle(whole, n)):
            return obstacle
        complete = narrow(whole, np.logical_and.reduce([whole.rows, *self._measured.values()]))
        if isinstance(complete, _Design):
            return complete
        own = whole.rows & self._measured.get(n, True)
        best = narrow(whole, own)
        if isinstance(best, str):
            share = f"It is measured in {own.sum():,} of {whole.rows.sum():,} rollouts."
            return best if own.sum() == whole.rows.sum() else f"{share} {best}"
        for rows in self._measured.values():
            if isinstance(narrower := narrow(best, rows), _Design):
                best = narrower
        return best

    def _write_caveats(self, n: int, design: _Design, whole: _Design) -> str | None:
        """The caveats about factor `n`'s effect, if there are any."""
        notes, held, loose = [], [], []
        if identical := [self._factors[k].name for k in design.identical[n] if k != n]:
            notes.append(
                f"It always occurs with {list_some(identical)}, so this is their joint effect."
            )
        for k, rows in self._measured.items():
            factor, is_measured = self._factors[k], rows[design.rows]
            if is_measured.all():
                held += [] if rows[whole.rows].all() else [factor.name]
            # A component that none of these rollouts has belongs to the reward of other tasks.
            elif is_measured.any() or factor.kind == "behavior":
                loose.append(factor.name)
        if held:
            size = f"{design.rows.sum():,} of {whole.rows.sum():,}"
            notes.append(f"Fitted on {size} rollouts: siblings with a value for {list_some(held)}.")
        if loose:
            notes.append(
                f"Too few siblings have a value for {list_some(loose)} to hold it fixed, "
                "so this effect may include it."
            )
        return _join_notes(*notes)

    def _find_obstacle(self, design: _Design, n: int) -> str | None:
        """Why a factor's effect cannot be estimated. It is still held fixed for the others."""
        if np.isnan(self._factors[n].values).all():
            return "The log has no responses, and no counts of their tokens."
        if design.n_uneven[n] < FEWEST_GROUPS:
            return _explain_too_few("this factor", design.n_uneven[n])
        entangled = design.regression.entangled[n]
        if entangled.sum() <= len(design.identical[n]):
            return None
        names = [self._factors[k].name for k in np.unique(design.owners[entangled]) if k != n]
        return f"Its effect cannot be separated from {list_some(names) or 'the curve in length'}."


def _join_notes(*notes: str | None) -> str | None:
    return " ".join(filter(None, notes)) or None


def _explain_too_few(what: str, n_groups: int) -> str:
    if not n_groups:
        return f"Siblings never differ in {what}."
    return (
        f"Siblings differ in {what} in only {pluralize(n_groups, 'group')}. "
        f"A fit needs {FEWEST_GROUPS}."
    )
