"""`reward_factors`: fit each run's total reward, and each of its components."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from rlgroup_frames._engine.registry import Tables, run_table
from rlgroup_frames._measures.factors.candidates import (
    Factor,
    lay_out,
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
from rlgroup_frames._words import counted, listed
from rlgroup_frames.schema._factors import FEWEST_GROUPS, LENGTH, REWARD_FACTORS, TOTAL
from rlgroup_frames.schema._reward_names import OUTCOME

Row = dict[str, Any]
_TOO_SMALL = (
    f"It takes {FEWEST_ROLLOUTS} scored rollouts, in {FEWEST_GROUPS} groups of two or more."
)


@run_table(["examined", "group_facts", "steps", "own_marks"], cached=True)
def reward_factors(t: Tables) -> pl.DataFrame:
    sizes = t["steps"].group_by("run_id").agg(pl.col("n_rollouts", "n_groups").sum())
    found: list[Row] = []
    for run_id, n_rollouts, n_groups in sizes.sort("run_id").collect().rows():
        is_large = n_rollouts >= FEWEST_ROLLOUTS and n_groups >= FEWEST_GROUPS
        if not is_large or (rows := load_rows(t, run_id)).is_empty():
            found.append({"run_id": run_id, **_explain_lack(_TOO_SMALL)})
            continue
        rows = read_factors(rows)
        for source in [None, *find_large_sources(rows)]:
            sample = Sample(rows if source is None else rows.filter(data_source=source))
            about = {"run_id": run_id, "data_source": source, "is_sampled": len(rows) < n_rollouts}
            found += [about | row for row in _fit_sample(sample)]
    return pl.DataFrame(found, REWARD_FACTORS.schema)


def _explain_lack(note: str, target: str = TOTAL) -> Row:
    """The one row of a target that cannot be fitted."""
    return _name_row(LENGTH, target) | {"kind": "length", "per": "doubling", "note": note}


def _name_row(factor: str, target: str) -> Row:
    name = factor if target == TOTAL else f"{factor} on {target}"
    return {"name": name, "factor": factor, "target": target}


def _fit_sample(sample: Sample) -> Iterator[Row]:
    factors = list_factors(sample)
    parts = [factor for factor in factors if factor.kind == "component"]
    # Components that add up to the total would leave the other factors nothing to explain.
    others = [factor for factor in factors if factor.kind != "component"]
    fitter = _Fitter(sample, others)
    total = fitter.fit(TOTAL, sample.reward)
    if total[0].get("effect") is not None and not sample.rows["words"].count():
        total[0]["note"] = "The log has no text, so format and named behaviors are not held fixed."
    weights = []
    if parts and total[0].get("n_rollouts"):
        # A component often is the test of the answer, and could not be told from it.
        with_parts = _Fitter(sample, [factor for factor in factors if factor.kind != "answer"])
        fitted = with_parts.fit(TOTAL, sample.reward)
        shared = {"surface_share": total[0]["surface_share"]}
        weights = [row | shared for row in fitted if row["kind"] == "component"]
    overall = find_trend(sample, sample.reward)
    yield from (row | _name_ends(overall) for row in [*total, *weights])
    paid = {row["factor"]: row["kind"] for row in [*total, *weights] if row.get("low", 0) > 0}
    for part in parts:
        rows, trend = fitter.fit(part.name, part.values), find_trend(sample, part.values)
        # That a cost or a mere count falls is no loss.
        is_merit = part.name in paid or OUTCOME.search(part.name) is not None
        traded = [
            row
            for row in rows
            if is_merit and row.get("high", 0) < 0 and paid.get(row["factor"], "answer") != "answer"
        ]
        about = _name_ends(trend)
        if overall and trend:
            # A trade among siblings predicts this very fall, so one test on one side decides.
            falls = trend.falls(0.05 if traded else 0.025 / len(parts))
            about["target_falls"] = is_merit and falls and overall.rises(0.025)
        yield from (row | about | {"is_trade": row in traded} for row in rows)


def _name_ends(trend: Trend | None) -> Row:
    return {"target_start": trend.start, "target_end": trend.end} if trend else {}


class _Design:
    """The factors of some rollouts that have siblings, ready to be fitted."""

    def __init__(self, sample: Sample, factors: list[Factor], rows: Array) -> None:
        self.groups = Groups(sample.group[rows])
        columns, self.owners = lay_out(factors, rows, self.groups)
        own = np.array([factor.values[rows] for factor in factors]).T
        self.n_uneven = self.groups.find_uneven(own).sum(axis=0)
        columns = self.groups.centre(columns)
        self.regression = Regression(columns, self.groups)
        # Identical factors split their effect evenly, and can only be told together.
        self.twins = [[n] for n in range(len(factors))]
        for n, k in np.argwhere(self.regression.entangled[: len(factors), : len(factors)]):
            if k != n and (columns[:, k] == columns[:, n]).all():
                self.twins[n].append(k)
        is_surface = np.array([factor.kind in ("length", "format") for factor in factors])
        self.surface = columns[:, is_surface[self.owners]]


class _Fitter:
    """Fits one list of factors to several targets, which mostly score the same rollouts."""

    def __init__(self, sample: Sample, factors: list[Factor]) -> None:
        self._sample, self._factors = sample, factors
        self._designs: dict[bytes, _Design] = {}

    def fit(self, target: str, values: Array) -> list[Row]:
        sample = self._sample
        rows = sample.in_training & np.isfinite(values)
        rows &= np.bincount(sample.group, rows)[sample.group] > 1
        if rows.sum() < FEWEST_ROLLOUTS or sample.count_groups(rows) < FEWEST_GROUPS:
            return [_explain_lack(_TOO_SMALL, target)]
        if (key := rows.tobytes()) not in self._designs:
            self._designs[key] = _Design(sample, self._factors, rows)
        design = self._designs[key]
        groups, regression = design.groups, design.regression
        is_uneven = groups.find_uneven(values[rows])
        if is_uneven.sum() < FEWEST_GROUPS:
            return [_explain_lack(_tell_too_few(f"their {target}", is_uneven.sum()), target)]
        if regression.free_rows < regression.rank:
            note = f"{rows.sum()} rollouts are too few for {len(self._factors)} factors."
            return [_explain_lack(note, target)]
        centred = groups.centre(values[rows, None])[:, 0]
        estimates = regression.fit(centred)
        about = {
            "n_rollouts": int(rows.sum()),
            "spread": float(np.sqrt(centred @ centred / (rows.sum() - len(groups)))),
            "surface_share": predict_held_out(design.surface, centred, groups, is_uneven)
            if design.surface.any()
            else None,
        }
        found, notes = [], [self._find_obstacle(design, n) for n in range(len(self._factors))]
        n_intervals = notes.count(None)
        for n, factor in enumerate(self._factors):
            row = about | _name_row(factor.name, target) | {"kind": factor.kind, "per": factor.per}
            row |= {"n_groups": int(design.n_uneven[n]), "note": notes[n]}
            if row["note"] is None:
                twins = design.twins[n]
                effect = len(twins) * float(estimates.effect[n])
                margin = len(twins) * estimates.find_margin(n, n_intervals)
                if names := [self._factors[k].name for k in twins if k != n]:
                    row["note"] = (
                        f"It always goes with {listed(names)}, and this is their joint effect."
                    )
                row |= {"effect": effect, "low": effect - margin, "high": effect + margin}
            found.append(row)
        return found

    def _find_obstacle(self, design: _Design, n: int) -> str | None:
        """Why a factor's effect cannot be told. It is held fixed for the others all the same."""
        if np.isnan(self._factors[n].values).all():
            return "The log has no responses, and no counts of their tokens."
        if design.n_uneven[n] < FEWEST_GROUPS:
            return _tell_too_few("it", design.n_uneven[n])
        entangled = design.regression.entangled[n]
        if entangled.sum() <= len(design.twins[n]):
            return None
        names = [self._factors[k].name for k in np.unique(design.owners[entangled]) if k != n]
        return f"It cannot be told apart from {listed(names) or 'its own bends'}."


def _tell_too_few(what: str, n_groups: int) -> str:
    if not n_groups:
        return f"Siblings never differ in {what}."
    return (
        f"Siblings differ in {what} in only {counted(n_groups, 'group')}. It takes {FEWEST_GROUPS}."
    )
