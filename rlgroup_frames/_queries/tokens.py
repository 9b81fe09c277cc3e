"""Where sampler and trainer disagree: by step, position, probability and token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._measures.causes.advice import NOT_FINITE, UNPAIRED
from rlgroup_frames._measures.causes.diagnosis import measure_removed
from rlgroup_frames._measures.causes.loading import (
    COUNTS,
    GAP,
    Examined,
    examine,
    load_tokens,
    mask_tokens,
    name_token,
    select_split,
)
from rlgroup_frames._measures.causes.unpaired import describe_unpaired
from rlgroup_frames._transforms.frames import IDENTITY, IS_TRAINING
from rlgroup_frames._words import list_some, pluralize

# The text of a token id, or None if the vocabulary lacks it.
Decode = Callable[[int], str | None]

_MOST_BINS, _MOST_TOKENS = 12, 8
_PROBABILITIES = [0.001, 0.01, 0.1, 0.5, 0.9]
_BANDS = ["under 0.001", "0.001 to 0.01", "0.01 to 0.1", "0.1 to 0.5", "0.5 to 0.9", "over 0.9"]


@dataclass(frozen=True)
class Breakdown:
    """One run's mismatch. `Mismatch` describes the fields."""

    run_id: str
    split: str | None
    other_splits: list[str]
    cause: str
    finding: str
    advice: str
    left_out: str
    cures: pl.DataFrame
    by_step: pl.DataFrame
    by_position: pl.DataFrame
    by_probability: pl.DataFrame
    by_token: pl.DataFrame
    response: pl.DataFrame


def break_down(
    data: Catalog,
    rollout_id: str | None = None,
    *,
    run_id: str | None = None,
    split: str | None = None,
    step: int | None = None,
    decode: Decode | None = None,
) -> Breakdown:
    run_id = _choose_run(data, run_id)
    splits = _list_splits(data, run_id)
    if split not in (None, *splits):
        raise make_unknown_error("split with tokens", str(split), splits)
    # A rollout requested by its id may be in any split.
    is_shown = select_split(run_id, split or splits[0])
    if rollout_id is not None and split is None:
        is_shown = pl.col("run_id") == run_id
    split = split or splits[0]
    is_own = select_split(run_id, split)
    left_out, remedies = _describe_left_out(data, is_own)
    rows = load_tokens(data, run_id, split)
    if rows.is_empty():
        nothing = f"No token of {run_id} has a finite log-probability on both sides."
        raise RlgroupError(" ".join([*(left_out or [nothing]), *remedies]))
    examined = examine(_add_text(rows, decode))
    diagnosis, compared = examined.diagnosis, examined.rows.filter(COUNTS)
    sample = compared.filter("in_sample") if compared["in_sample"].any() else compared
    if diagnosis.cause != "precision" or not remedies:
        remedies.insert(0, diagnosis.advice)
    return Breakdown(
        run_id,
        split,
        [other for other in splits if other != split],
        diagnosis.cause,
        diagnosis.finding,
        " ".join(remedies),
        " ".join(left_out),
        _list_corrections(examined),
        _sum_by_step(data, is_own),
        _sum_by_position(sample),
        _sum_by_probability(sample),
        _sum_by_token(sample),
        _load_response(data, is_shown, rollout_id, step, decode),
    )


def _sum_by_step(data: Catalog, is_own: pl.Expr) -> pl.DataFrame:
    """The mismatch of all rollouts, in at most a dozen bins of steps."""
    step, n = pl.col("step"), pl.col("n_tokens")
    stretch = pl.int_range(pl.len()) * _MOST_BINS // pl.len()
    means = ((pl.col(name) * n).sum() / n.sum() for name in ("mean_abs", "k1", "k3"))
    return (
        data.frame("mismatch")
        .filter(n > 0, is_own)
        .sort("step")
        .group_by("split", stretch.alias("stretch"), maintain_order=True)
        .agg(_name_range(step).alias("steps"), n.sum(), *means)
        .drop("stretch")
    )


def _sum_by_position(rows: pl.DataFrame) -> pl.DataFrame:
    """The mismatch by position: the first token alone, then bins that double in length."""
    place = pl.col("position")
    stretch = (place + 1).log(2).add(1e-9).floor()
    return _sum_by(rows, stretch, _name_range(place).alias("positions"))


def _sum_by_probability(rows: pl.DataFrame) -> pl.DataFrame:
    """Bin by the geometric mean of both probabilities, so that neither side's noise skews it."""
    middle = ((rows["sampler_logprob"] + rows["trainer_logprob"]) / 2).exp()
    rows = rows.with_columns(band=np.digitize(middle.to_numpy(), _PROBABILITIES))
    name = pl.col("band").first().replace_strict(dict(enumerate(_BANDS)))
    return _sum_by(rows, pl.col("band"), name.alias("probability"))


def _sum_by_token(rows: pl.DataFrame) -> pl.DataFrame:
    """The tokens that hold the most error. Empty if the log has neither ids nor text."""
    kind = pl.coalesce(pl.col("token_id").cast(pl.String), "#" + pl.col("token"))
    sums = _sum_by(rows, kind, pl.col("token_id", "token").first())
    known = sums.filter(pl.col("token_id").is_not_null() | pl.col("token").is_not_null())
    worst = known.sort("error_share", descending=True, maintain_order=True).head(_MOST_TOKENS)
    names = [name_token(*row) for row in worst["token_id", "token"].iter_rows()]
    return worst.with_columns(token=pl.Series(names, dtype=pl.String)).drop("token_id")


def _load_response(
    data: Catalog, is_own: pl.Expr, rollout_id: str | None, step: int | None, decode: Decode | None
) -> pl.DataFrame:
    """One rollout's `tokens`, with their `gap`. The default has the largest mean absolute gap."""
    rollouts = data["rollout_mismatch"].filter(pl.col("n_tokens") > 0, is_own)
    where = "" if step is None else f" in step {step}"
    if step is not None:
        rollouts = rollouts.filter(step=step)
    if rollout_id is not None:
        rollouts = rollouts.filter(rollout_id=rollout_id)
    found = rollouts.sort("mean_abs", descending=True, maintain_order=True).collect()
    if found.is_empty():
        named = "" if rollout_id is None else f" named {rollout_id!r}"
        raise RlgroupError(f"No rollout{named}{where} has log-probabilities from both sides.")
    if rollout_id is not None and found["step"].n_unique() > 1:
        steps = list_some(found["step"].unique().sort(), 12)
        raise RlgroupError(f"{rollout_id!r} fits several rollouts. Choose its step: {steps}.")
    chosen: dict[str, Any] = found.row(0, named=True)
    is_chosen = (pl.col(name).eq_missing(chosen[name]) for name in IDENTITY)
    rows = data.scan("tokens", [chosen["step"]]).filter(*is_chosen).collect()
    if rows.is_empty():
        raise RlgroupError(
            f"The tokens of {chosen['rollout_id']!r} were not kept. Audit with `all_tokens=True`."
        )
    rows = mask_tokens(_add_text(rows, decode).with_columns(rollout=0))
    return rows.with_columns(gap=GAP).drop("rollout")


def _choose_run(data: Catalog, run_id: str | None) -> str:
    runs = data.frame("mismatch")["run_id"].unique().sort().to_list()
    if not runs:
        raise RlgroupError(
            "No token has a log-probability from both sampler and trainer. Log the lists "
            "`sampler_logprobs` and `trainer_logprobs`, of equal length, with each rollout."
        )
    if run_id is None and len(runs) > 1:
        raise RlgroupError(
            f"There are several runs. Choose one with `run_id=`: {list_some(runs, 12)}."
        )
    if run_id not in (None, *runs):
        raise make_unknown_error("run with tokens", str(run_id), runs)
    return run_id or runs[0]


def _list_splits(data: Catalog, run_id: str) -> list[str]:
    """The splits with log-probabilities from both sides, training first."""
    steps = data.frame("mismatch").filter(run_id=run_id).sort(~IS_TRAINING, "split")
    return steps["split"].unique(maintain_order=True).to_list()


def _describe_left_out(data: Catalog, is_own: pl.Expr) -> tuple[list[str], list[str]]:
    """Sentences on the tokens that could not be compared, and on what to do about them."""
    rollouts, reasons, remedies = data["rollout_mismatch"].filter(is_own), [], []
    if len(unpaired := rollouts.filter("is_unpaired").collect()):
        reasons.append(describe_unpaired(unpaired))
        remedies.append(UNPAIRED)
    if n := rollouts.select(pl.col("n_non_finite").sum()).collect().item():
        reasons.append(f"A log-probability is not finite for {pluralize(n, 'token')}.")
        remedies.append(NOT_FINITE)
    return reasons, remedies


def _add_text(rows: pl.DataFrame, decode: Decode | None) -> pl.DataFrame:
    if decode is None:
        return rows
    texts = {token: decode(token) for token in rows["token_id"].drop_nulls().unique()}
    decoded = pl.col("token_id").replace_strict(texts, default=None, return_dtype=pl.String)
    return rows.with_columns(token=pl.coalesce(decoded, "token"))


def _list_corrections(examined: Examined) -> pl.DataFrame:
    rows = [
        (cure.cause, cure.action, measure_removed(examined.pairs, cure), cure.fits)
        for cure in examined.diagnosis.cures
    ]
    return pl.DataFrame(rows, ["cause", "cure", "removed", "fits"], orient="row")


def _sum_by(rows: pl.DataFrame, key: pl.Expr, label: pl.Expr) -> pl.DataFrame:
    total = rows.select(GAP.abs().sum()).item() or 1.0
    sums = rows.group_by(key.alias("key")).agg(
        label,
        n_tokens=pl.len().cast(pl.Int64),
        mean_abs=GAP.abs().mean(),
        mean_gap=GAP.mean(),
        error_share=GAP.abs().sum() / total,
    )
    return sums.sort("key").drop("key")


def _name_range(value: pl.Expr) -> pl.Expr:
    first, last = value.min(), value.max()
    return (
        pl.when(first == last)
        .then(first.cast(pl.String))
        .otherwise(pl.format("{} to {}", first, last))
    )
