"""Checks on the mismatch between sampler and trainer, and on the importance weights for it."""

import numpy as np
import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.needs import require
from rlgroup_frames._checks.queries import (
    IS_UNMASKED,
    ROLLOUT_KEY,
    aggregate,
    count_steps,
    describe,
    list_evidence,
    select_having,
    short,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.causes.advice import ADVICE, NOT_FINITE, UNPAIRED, WITHOUT_TOKENS
from rlgroup_frames._measures.causes.growth import find_growth
from rlgroup_frames._measures.causes.loading import Examined, examine, load_tokens
from rlgroup_frames._measures.causes.unpaired import describe_unpaired
from rlgroup_frames._measures.search.fields import PREFIX, with_fields
from rlgroup_frames._transforms.frames import (
    GROUP_KEY,
    IDENTITY,
    IS_TRAINING,
    PLACE,
    STEP_KEY,
    finite,
)
from rlgroup_frames._words import format_cell, format_share, shorten

_ERROR, _TOKENS = pl.col("logprob_error"), pl.col("response_tokens").fill_null(1).clip(1)
_IS_BROKEN = (~_ERROR.is_finite()).fill_null(False)
_IS_UNPAIRED = pl.col("surplus").is_not_null()
_IS_FAULT = pl.col("is_off") & (pl.col("cause") != "precision") | _IS_BROKEN | _IS_UNPAIRED
# A larger mean ratio comes from a few tokens, so its exact size is not worth showing.
_LARGEST_SHOWN = 1000
# Rounding that changes a probability by less than this share is not reported.
_VISIBLE = 0.01
_BY_CHANCE = 0.01
# A rollout with a weight below `_LOST_WEIGHT` is hardly trained on. The check warns if the share of
# such rollouts reaches `_MOST_LOST`.
_LOST_WEIGHT, _MOST_LOST = 0.1, 0.1
_FEWEST_SMALL_RATIOS = 20


@check(
    "warning",
    "rollouts",
    needs={"grouped": [], "tokens": [], "mismatch": [], "rollout_mismatch": []},
    threshold=(1.05, "the largest mean probability ratio allowed in a step, if no cause is found"),
)
def logprob_mismatch(t: Tables, threshold: float) -> Evidence:
    """The trainer and the sampler disagree on the probability of the sampled tokens.
    Log-probabilities that are not finite, are above 0 or differ in number count too. If the log has
    a value for each token, the check diagnoses the `cause`: `shift`, `temperature`, `top-p`,
    `stale-weights`, `placeholder`, `token`, `precision` or `unknown`. A clear cause is a warning
    however small the mismatch is. The mismatch is measured as a ratio: the mean of
    exp(abs(difference in log-probability)).

    Training is off-policy without accounting for it. Importance weights that are computed from
    wrong values add more bias.

    This is fine if importance weights correct for asynchronous sampling or quantization. Rounding
    (`precision`) is only info, and so is a mismatch in validation alone.

    Follow the advice for the cause. `rlgroup tokens` shows which tokens disagree.
    """
    rows = _list_compared(t)
    mean = (finite(_ERROR) * _TOKENS).sum() / _TOKENS.filter(_ERROR.is_finite()).sum()
    trained = rows.filter(IS_UNMASKED).with_columns(step_error=mean.over(STEP_KEY))
    figures = ["logprob_error", "logprob_shift", "step_error", "data_source", "surplus"]
    kept = trained.select(*ROLLOUT_KEY, *PLACE, *figures, _TOKENS).collect()
    if kept.is_empty():
        return Evidence(0)
    found = pl.concat(_find_in_run(t, own, threshold) for own in kept.partition_by("run_id"))
    is_vast = finite(_ERROR) > _LARGEST_SHOWN
    ratio = pl.when(is_vast).then(pl.lit(f"above {_LARGEST_SHOWN:,}")).otherwise(short(_ERROR))
    detail = (
        pl.when(_IS_UNPAIRED)
        .then(describe("unequal lists: the trainer's length minus the sampler's is {}", "surplus"))
        .otherwise(
            describe("mean ratio {}, mean log-prob difference {}", ratio, short("logprob_shift"))
        )
    )
    diagnosed = ["is_off", "cause", "diagnosis", "advice"]
    return Evidence(len(kept), list_evidence(found, detail, *figures, *diagnosed))


def _list_compared(t: Tables) -> pl.LazyFrame:
    """The rollouts with values from both sides. Those with unequal lists have a `surplus`."""
    unpaired = t["rollout_mismatch"].filter("is_unpaired").select(*IDENTITY, "surplus").collect()
    if unpaired.is_empty():
        require(t, {"grouped": ["logprob_error"]})
        return select_having(t, "logprob_error").with_columns(surplus=pl.lit(None, pl.Int64))
    rows = t["grouped"].join(
        unpaired.lazy(), IDENTITY, "left", nulls_equal=True, maintain_order="left"
    )
    return rows.filter(_ERROR.is_not_null() | _IS_UNPAIRED)


def _find_in_run(t: Tables, rows: pl.DataFrame, threshold: float) -> pl.DataFrame:
    """The evidence of the first split that has a fault. Training is tried first."""
    splits = rows.sort(~IS_TRAINING, maintain_order=True).partition_by("split")
    found = []
    for own in splits:
        found.append(_find_in_split(t, own, threshold))
        # If there is a real fault, leave out the rollouts that only show rounding.
        if len(faults := found[-1].filter(_IS_FAULT)):
            return faults
    return found[0]


def _find_in_split(t: Tables, rows: pl.DataFrame, threshold: float) -> pl.DataFrame:
    """One split's evidence. Rollouts with `is_off` have a `cause`, `diagnosis` and `advice`."""
    rows = rows.with_columns(is_over=(pl.col("step_error") > threshold) & (threshold < _ERROR))
    tokens = load_tokens(t, *rows["run_id", "split"].row(0))
    cited, cause, diagnosis, advice = pl.col("is_over"), "unknown", None, WITHOUT_TOKENS
    is_clear = False
    if len(tokens):
        examined = examine(tokens)
        found = examined.diagnosis
        cause, diagnosis, advice = found.cause, found.finding, found.advice
        if is_clear := found.affected is not None:
            cited = pl.lit(_find_affected(rows, examined))
        elif cause == "precision" and examined.pairs.error.mean() > _VISIBLE:
            cited = _ERROR.is_finite()
        elif cause == "unknown":
            advice = f"Read the worst response with `rlgroup tokens`. {advice}"
    if cause == "unknown" and not is_clear and rows["is_over"].any():
        # The means of all rollouts may show a cause that the sampled tokens do not.
        usable = rows.filter(_ERROR.is_finite(), _ERROR >= 1).drop_nulls("step")
        sizes = usable["response_tokens"].cast(pl.Float64).to_numpy()
        errors = np.log(usable["logprob_error"].to_numpy()) * sizes
        if growth := find_growth(usable["step"].to_numpy(), errors, sizes):
            cause, diagnosis = "stale-weights", f"{growth.finding}."
            advice, is_clear = ADVICE[cause], True
    is_off = cited.fill_null(False)
    if cause == "unknown" and not is_clear:
        is_off &= ~_IS_BROKEN
        if len(over := rows.filter(is_off)):
            diagnosis = (
                f"In {count_steps(over)} the sampler and the trainer disagree on the tokens' "
                f"probabilities, by a mean ratio above {threshold:g}. {diagnosis or ''}"
            ).strip()
    return rows.with_columns(
        is_off=is_off,
        cause=pl.when(is_off).then(pl.lit(cause)).otherwise(pl.lit("unknown")),
        diagnosis=pl.when(is_off).then(pl.lit(diagnosis, pl.String)),
        advice=pl.when(is_off).then(pl.lit(advice)),
    ).filter(pl.col("is_off") | _IS_BROKEN | _IS_UNPAIRED)


def _find_affected(rows: pl.DataFrame, examined: Examined) -> pl.Series:
    """Flag the examined rollouts that show the fault, and the others whose error is as large."""
    shows = pl.col("is_affected")
    rows = rows.join(
        examined.list_rollouts(), IDENTITY, "left", nulls_equal=True, maintain_order="left"
    )
    source = pl.col("data_source").fill_null("")
    is_as_bad = (
        (finite(_ERROR).filter(~shows).max().fill_null(0) < _ERROR)
        & (finite(_ERROR).filter(shows).min() <= _ERROR)
        & source.is_in(source.filter(shows).implode())
    )
    return rows.select(shows.fill_null(is_as_bad)).to_series()


@logprob_mismatch.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    off, broken, unpaired = map(found.filter, (pl.col("is_off"), _IS_BROKEN, _IS_UNPAIRED))
    parts, advice = [], []
    if len(off):
        parts += _describe_gap(t, off)
        advice.append(off["advice"][0])
    if len(unpaired):
        parts.append(describe_unpaired(unpaired))
        advice.append(UNPAIRED)
    if len(broken):
        parts.append(
            f"In {count_steps(broken)} the sampler's or the trainer's log-probabilities are not "
            "all finite."
        )
        advice.append(NOT_FINITE)
    words = Wording(" ".join(parts), action=" ".join(advice))
    # A user who set a threshold wants a warning for any mismatch above it.
    is_over = aggregate(found, (pl.col("step_error") > threshold).any())
    is_asked_for = "logprob-mismatch" in t.settings.thresholds and is_over
    is_trained_on = aggregate(found, IS_TRAINING.any())
    if not is_trained_on:
        words.message = f"In validation only: {words.message[0].lower()}{words.message[1:]}"
        words.action = (
            "Nothing is trained on these rollouts, and validation often samples with settings of "
            "its own. `rlgroup tokens --split validation` shows them."
        )
    if not (is_trained_on and aggregate(found, _IS_FAULT.any())) and not is_asked_for:
        words.severity = "info"
    return words


def _describe_gap(t: Tables, off: pl.DataFrame) -> list[str]:
    parts = [off["diagnosis"][0]]
    if worst := aggregate(off, pl.col("step_error").max()):
        ratio = (
            f"above {_LARGEST_SHOWN:,}" if worst > _LARGEST_SHOWN else f"of {format_cell(worst)}"
        )
        parts.append(f"In the worst step, the probabilities differ by a mean ratio {ratio}.")
    if source := _find_only_source(t, off):
        parts.append(f"It occurs only in the source {shorten(source, 60)}.")
    return parts


def _find_only_source(t: Tables, found: pl.DataFrame) -> str | None:
    """The data source that has all the evidence, if that is unlikely to be chance."""
    first: str | None = found["data_source"][0]
    is_its = pl.col("data_source").eq_missing(first)
    peers = select_having(t, "logprob_error").filter(pl.col("split").eq_missing(found["split"][0]))
    share = aggregate(peers, is_its.mean())
    is_unlikely = share ** found.select(GROUP_KEY).n_unique() < _BY_CHANCE
    return first if is_unlikely and aggregate(found, is_its.all()) else None


@check("warning", "rollouts", needs={"grouped": ["logprob_shift"], "examined": []})
def sequence_ratio(t: Tables, _: float) -> Evidence:
    """Sequence-level importance weights give at least a tenth of the rollouts almost no weight, or
    mask them. The check takes as the weight any logged field that equals the product of the
    per-token ratios. It reads a sample of the rollouts.

    Small per-token differences multiply over a response. Long responses lose their weight, and the
    policy learns mostly from short ones.

    This is fine if you mean to drop those rollouts.

    Weight each token by its own ratio, or use the geometric mean of a sequence's ratios.
    """
    log_ratio = pl.col("logprob_shift") * pl.col("response_tokens")
    rows = t["examined"].filter(log_ratio.is_finite()).collect()
    found, has_weight = [], False
    for own in map(with_fields, rows.partition_by("run_id")):
        numbers = [n for n, kind in own.schema.items() if n.startswith(PREFIX) and kind.is_float()]
        has_weight |= bool(numbers)
        name = next((name for name in numbers if _is_ratio(own, name, log_ratio)), None)
        if name is None:
            continue
        weight = pl.col(name)
        lost = own.filter((weight < _LOST_WEIGHT) | ~IS_UNMASKED & (log_ratio > 0))
        if len(lost) >= _MOST_LOST * len(own):
            field = pl.lit(name.removeprefix(PREFIX).partition(":")[2]).alias("field")
            detail = describe("weight {} for {} tokens", short(weight), "response_tokens")
            columns = [field, weight.alias("weight"), "response_tokens", "masked"]
            found.append(list_evidence(lost, detail, *columns))
    if not has_weight:
        raise Skipped("no importance weights", "Log each rollout's weight as a field.")
    return Evidence(len(rows), pl.concat(found) if found else None)


def _is_ratio(rows: pl.DataFrame, name: str, log_ratio: pl.Expr) -> bool:
    """Whether a field equals the sequence's ratio. Only small ratios escape any cap."""
    small = rows.filter(log_ratio.is_between(-5, -0.5), pl.col(name) > 0)
    is_equal = (pl.col(name).log() - log_ratio).abs() < 0.1
    return len(small) >= _FEWEST_SMALL_RATIOS and aggregate(small, is_equal.mean()) >= 0.9


@sequence_ratio.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    length = pl.col("response_tokens")
    rows = t["examined"].filter((pl.col("logprob_shift") * length).is_finite())
    lengths = rows.select(length).collect().to_series()
    shortest, longest = length <= lengths.quantile(0.25), length >= lengths.quantile(0.75)
    short_share, long_share = (
        format_share(aggregate(found, side.sum()) / aggregate(rows, side.sum()))
        for side in (shortest, longest)
    )
    return Wording(
        f"Sequence-level importance weights leave {format_share(len(found) / len(lengths))} "
        "of rollouts "
        f"masked or with a weight under {_LOST_WEIGHT:g}: {long_share} of the longest quarter, and "
        f"{short_share} of the shortest. The weight, `{shorten(found['field'][0], 60)}`, is the "
        "product of the per-token ratios between trainer and sampler."
    )
