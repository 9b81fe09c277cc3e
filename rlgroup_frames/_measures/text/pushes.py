"""Sum how strongly the advantages favor a property of responses, by step and data source.

`push` is the sum of each advantage times the property's difference from its group's mean.
`unearned` is the same for the outcome among equally right siblings, with length held fixed.
"""

from typing import Any

import numpy as np
import polars as pl

from rlgroup_frames._transforms.frames import HUGE, STEP_KEY, finite

Array = Any
# The values of `rightness`. NO_ANSWER is separate, since a format reward favors having an answer.
NO_ANSWER, WRONG, RIGHT = 1, 2, 3
# A format reward also favors the tags that the prompts ask for. This many tags are held fixed.
_MOST_TAGS = 3
_STRATA_PER_GROUP = (RIGHT + 1) * (_MOST_TAGS + 1)
# The reward's curve in length may bend at these quantiles.
_BENDS = [0, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95]
_MOST_FITS, _ROLLOUTS_PER_BEND = 200, 10
# A residual below this share of the largest outcome may come from rounding in the log.
_ROUNDING = 1e-3
# When choosing an example, extra reward for a wrong answer counts this many times a plain push.
_WRONG_ANSWER_WEIGHT = 10


class Siblings:
    """Rollouts in their groups, and in *strata*: siblings that are equally right.

    It needs `group_number`, `advantage`, `reward`, `clean_outcome`, `rightness`,
    `response_chars` and `response_tokens`. A whole run's sample also has `words` and `prompt`.
    """

    def __init__(self, rows: pl.DataFrame, *, is_whole_run: bool = False) -> None:
        self._rows = rows
        numbers = rows.select(
            group=pl.col("group_number").rank("dense") - 1,
            step=pl.col("step_number").rank("dense") - 1,
            cell=pl.struct("step_number", "data_source").rank("dense") - 1,
            advantage=finite(pl.col("advantage")),
            reward=finite(pl.col("reward")),
            outcome=pl.when(pl.col("rightness").is_not_null()).then("clean_outcome"),
            rightness=pl.col("rightness").fill_null(0),
            tags=_count_asked_tags(rows) if is_whole_run else 0,
            chars=pl.col("response_chars").fill_null(0).cast(pl.Float64),
            length=pl.coalesce("response_tokens", "response_chars", 0).cast(pl.Float64),
            source=pl.col("data_source").fill_null("").rank("dense"),
        )
        numbers = numbers.with_columns(pl.col("advantage", "reward", "outcome").clip(-HUGE, HUGE))
        column = {series.name: series.to_numpy() for series in numbers}
        self.group, self._cell = column["group"].astype(np.intp), column["cell"].astype(np.intp)
        self._scored = ~np.isnan(column["reward"])
        self._known = ~np.isnan(column["outcome"])
        kind = column["rightness"] + (RIGHT + 1) * column["tags"]
        strata = self.group * _STRATA_PER_GROUP + np.where(self._known, kind, 0)
        # Numbered without gaps, since every sum by stratum is as long as the highest number.
        self.stratum = (np.bincount(strata) > 0).cumsum()[strata] - 1
        self._is_wrong = self._known & (column["rightness"] < RIGHT)
        self.advantage = _center(column["advantage"], self.group, ~np.isnan(column["advantage"]))
        self._reward = _center(column["reward"], self.group, self._scored)
        # `unearned` is the outcome relative to equally right siblings, minus what length explains.
        outcome, cell = _center(column["outcome"], self.stratum, self._known), self._cell
        if is_whole_run and outcome.any():
            self.unearned = self._remove_length(outcome, column)
        else:
            length = _center(column["length"], self.stratum, self._known)
            slope = np.bincount(cell, outcome * length) / np.bincount(cell, length**2).clip(1e-9)
            self.unearned = outcome - slope[cell] * length
        largest, _ = _find_best(np.abs(np.nan_to_num(column["outcome"])), cell)
        self.unearned[np.abs(self.unearned) < _ROUNDING * largest[cell] + 1e-9] = 0
        # It is 0 where equally right siblings have the same outcome.
        self.unearned[np.bincount(self.stratum, np.abs(outcome))[self.stratum] == 0] = 0

    def _remove_length(self, outcome: Array, column: dict[str, Array]) -> Array:
        """Subtract a curve in length, fitted for each source's right and wrong answers."""
        curves = []
        for length in (column[name] for name in ("chars", "length")):
            bends = np.quantile(length, _BENDS)
            curves += [(length - bend).clip(0) / (length.max() + 1) for bend in np.unique(bends)]
        # Some penalties rank a response's length within its group.
        longest, shortest = (
            _find_best(sign * column["length"] + 1e9, self.group)[0] - 1e9 for sign in (1, -1)
        )
        curves.append(
            (column["length"] + shortest[self.group]) / (longest + shortest).clip(1)[self.group]
        )
        basis = np.stack([_center(curve, self.stratum, self._known) for curve in curves], axis=1)
        rest, kinds = outcome.copy(), 2 * column["source"].astype(np.intp) + self._is_wrong
        for kind in np.unique(kinds[outcome != 0])[:_MOST_FITS]:
            own = np.flatnonzero((kinds == kind) & self._known)
            # With few rollouts, fit only a straight line.
            used = basis[own] if len(own) > _ROLLOUTS_PER_BEND * basis.shape[1] else basis[own, :1]
            rest[own] -= used @ np.linalg.lstsq(used, outcome[own], rcond=1e-9)[0]
        return rest

    def sum_pushes(self, properties: dict[str, Array]) -> pl.DataFrame:
        """A row per property, step and data source. The columns are those of `sums`."""
        group, cell, stratum = self.group, self._cell, self.stratum
        group_cell = np.zeros(group.max() + 1, np.intp)
        group_cell[group] = cell
        size = np.bincount(stratum, self._known)
        noise = (np.bincount(stratum, self.unearned**2) / np.maximum(size - 1, 1))[stratum]
        n_cells = cell.max() + 1

        def by_cell(values: Array) -> Array:
            return np.bincount(cell, values, n_cells)

        def squared_by_group(values: Array) -> Array:
            return np.bincount(group_cell, np.bincount(group, values) ** 2, n_cells)

        firsts = np.unique(cell, return_index=True)[1]
        cells: pl.DataFrame = (
            self._rows[firsts]
            .select(*STEP_KEY, "data_source")
            .with_columns(mass=by_cell(np.abs(self.advantage)))
        )
        frames: list[pl.DataFrame] = []
        # Most built-in behaviors never occur, so their sums are computed once.
        absent: dict[bytes, pl.DataFrame] = {}
        for given in properties.values():
            known = ~np.isnan(given := given.astype(np.float64))
            where_absent = b"" if given[known].any() else known.tobytes()
            if where_absent in absent:
                frames.append(absent[where_absent])
                continue
            value = np.where(known, given, 0)
            apart = _center(value, group, known & self._scored)
            held = _center(value, stratum, known & self._known)
            pushed, unearned = self.advantage * apart, self.unearned * held
            # The best example has the property, and a sibling that lacks it.
            shows = np.abs(pushed) + _WRONG_ANSWER_WEIGHT * unearned.clip(0) * self._is_wrong + 1e-6
            strength, example = _find_best(np.where(apart > 0, shows, 0) + 1e-9 * (value > 0), cell)
            other = example[cell]
            contrast = np.tanh(np.abs(self.advantage - self.advantage[other]))
            contrast += 1 + ((stratum == stratum[other]) & (unearned[other] > 0))
            has_sibling, sibling = _find_best(
                contrast * ((group == group[other]) & (apart < 0)), cell
            )
            figures = {
                "n": by_cell(known).astype(np.int64),
                "total": by_cell(value),
                "push": by_cell(pushed),
                "push_squares": squared_by_group(pushed),
                "gain": by_cell(self._reward * apart),
                "spread": by_cell(apart**2),
                "unearned": by_cell(unearned),
                "unearned_if_wrong": by_cell(unearned * self._is_wrong),
                "unearned_squares": squared_by_group(unearned),
                "unearned_variance": by_cell(noise * held**2),
                "unearned_spread": by_cell(held**2),
                "example_strength": strength,
                "example_group": example,
                "example_rollout": np.where(strength > 0, example, -1),
                "example_sibling": np.where(has_sibling > 0, sibling, -1),
            }
            frames.append(pl.DataFrame(figures))
            if where_absent:
                absent[where_absent] = frames[-1]
        number, place = np.divmod(np.arange(len(frames) * n_cells), n_cells)
        names = pl.Series("name", list(properties), pl.String)[number]
        found = pl.concat(frames)
        return (
            cells[place]
            .hstack([names, *found])
            .with_columns(
                example_group=self._look_up("group_id", found["example_group"]),
                example_rollout=self._look_up("rollout_id", found["example_rollout"]),
                example_sibling=self._look_up("rollout_id", found["example_sibling"]),
            )
        )

    def _look_up(self, column: str, places: pl.Series) -> pl.Series:
        """A column's values in these rows. A place of -1 gives null."""
        return self._rows[column].gather(places.set(places < 0, None))


def _count_asked_tags(rows: pl.DataFrame) -> pl.Expr:
    """How many of the tags that the prompts ask for a response closes."""
    prompts = rows["prompt"].drop_nulls()
    tags = prompts.str.extract_all(r"<[a-z_]+>").list.unique().explode(empty_as_null=False)
    usual = sorted(tag for tag, n in tags.value_counts().iter_rows() if 4 * n > len(prompts))
    closed = (
        pl.col("words").str.contains(f"</{tag[1:]}", literal=True) for tag in usual[:_MOST_TAGS]
    )
    return pl.sum_horizontal(pl.lit(0), *closed).cast(pl.Int64)


def _find_best(scores: Array, cell: Array) -> tuple[Array, Array]:
    """The highest score of each cell, and the first row that has it."""
    best = np.zeros(cell.max() + 1)
    np.maximum.at(best, cell, scores)
    places = np.zeros(len(best), np.intp)
    top = np.flatnonzero(scores == best[cell])[::-1]
    places[cell[top]] = top
    return best, places


def _center(values: Array, classes: Array, known: Array) -> Array:
    """Each known value minus the mean of its class, and 0 for the others."""
    if not known.any():
        return np.zeros(len(values))
    values = np.where(known, values, 0.0)
    mean = np.bincount(classes, values) / np.maximum(np.bincount(classes, known), 1)
    gap = np.where(known, values - mean[classes], 0.0)
    return np.where(np.abs(gap) > 1e-12 * np.abs(values), gap, 0.0)
