"""Rates and their 95% intervals, by prediction-powered inference.

Each function takes a random sample of rollouts. Every row has a classifier's `guess`, and a random
few also have the model's `answer`. An estimate is the mean guess, corrected by the mean error on
the answered rows. So a poor classifier widens the interval, but does not bias it.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import polars as pl

_Z = 1.96
# A sample can miss a rare kind of error, so the variance assumes this many extra wrong guesses.
_UNSEEN_ERRORS = 3
_ANSWERS_IN_A_BIN, _MOST_BINS = 40, 10
_LEAST_COMPARED = 20

_PART = {"run_id": pl.String, "split": pl.String}
_RATE = {"n_answers": pl.Int64, **dict.fromkeys(["rate", "low", "high"], pl.Float64)}
_EFFECT = dict.fromkeys(["effect", "effect_low", "effect_high"], pl.Float64)
_STEPS = dict.fromkeys(["first_step", "last_step"], pl.Int64)


class Estimate(NamedTuple):
    value: float | None = None
    low: float | None = None
    high: float | None = None


def estimate_rate(rows: pl.DataFrame) -> Estimate:
    """The share of YES."""
    answers, guesses, is_known = _unpack(rows)
    if not (n := len(answers)):
        return Estimate()
    errors = answers - guesses[is_known]
    rate = float(guesses.mean() + errors.mean())
    spread = rate * (1 - rate)
    variance = spread / len(rows) + (errors.var() + _UNSEEN_ERRORS / n) * (1 / n - 1 / len(rows))
    if spread > 0 and variance < spread / n:
        # The effective sample size: this many answers without guesses would be as precise.
        effective_n = spread / variance
    else:
        rate, effective_n = float(answers.mean()), n
    # Agresti and Coull's interval, which holds near 0 and 1 as well.
    center = (rate * effective_n + _Z**2 / 2) / (effective_n + _Z**2)
    margin = _Z * math.sqrt(center * (1 - center) / (effective_n + _Z**2))
    return Estimate(rate, max(float(center - margin), 0.0), min(float(center + margin), 1.0))


def estimate_effect(rows: pl.DataFrame) -> Estimate:
    """Among siblings with different rewards: the better one's rate of YES minus the worse one's.

    This is a weighted sum of single answers, so the model need not be asked about whole groups.
    A group's weights sum to 0, so whatever its rollouts share cancels out.
    """
    rows = rows.filter(pl.col("wins") + pl.col("losses") > 0)
    answers, guesses, is_known = _unpack(rows)
    if (n := len(answers)) < _LEAST_COMPARED:
        return Estimate()
    wins, losses = rows["wins"].to_numpy(), rows["losses"].to_numpy()
    weights = (wins - losses) / ((wins + losses).mean() / 2)
    shown, errors = (
        (values - values.mean()) * weights[is_known]
        for values in (answers, answers - guesses[is_known])
    )
    effect = np.clip(((guesses - guesses.mean()) * weights).mean() + errors.mean(), -1, 1)
    variance = shown.var() / len(rows) + errors.var() * (1 / n - 1 / len(rows))
    margin = _Z * math.sqrt(variance + _UNSEEN_ERRORS * (weights**2).mean() / n**2)
    return Estimate(*np.clip([effect, effect - margin, effect + margin], -1, 1).tolist())


def tabulate_runs(rows: pl.DataFrame) -> pl.DataFrame:
    """The rate and effect per run and split. Validation has no effect: it is not trained on."""
    found = []
    for (run, split), part in _split_by_run(rows):
        effect = Estimate() if split == "validation" else estimate_effect(part)
        found.append((run, split, part["answer"].count(), *estimate_rate(part), *effect))
    return pl.DataFrame(found, {**_PART, **_RATE, **_EFFECT}, orient="row")


def tabulate_steps(rows: pl.DataFrame) -> pl.DataFrame:
    """The rate in bins of whole steps. The bins have about equal numbers of rollouts."""
    found, step = [], pl.col("step")
    for key, part in _split_by_run(rows.drop_nulls("step")):
        n_bins = min(max(part["answer"].count() // _ANSWERS_IN_A_BIN, 1), _MOST_BINS)
        bins = ((step.rank("average") - 1) * n_bins / pl.len()).floor().alias("bin")
        for _, some in part.sort("step").group_by(bins, maintain_order=True):
            steps = some["step"][0], some["step"][-1]
            found.append((*key, *steps, some["answer"].count(), *estimate_rate(some)))
    return pl.DataFrame(found, {**_PART, **_STEPS, **_RATE}, orient="row")


def _split_by_run(rows: pl.DataFrame) -> list[tuple[tuple[Any, ...], pl.DataFrame]]:
    return list(rows.sort(*_PART, maintain_order=True).group_by(*_PART, maintain_order=True))


def _unpack(rows: pl.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The answers, all guesses, and which of those have an answer."""
    answers = rows["answer"].cast(pl.Float64)
    is_known = answers.is_not_null().to_numpy()
    return answers.drop_nulls().to_numpy(), rows["guess"].to_numpy(), is_known
