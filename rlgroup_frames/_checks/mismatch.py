"""Checks on how far sampler and trainer disagree, why, and what importance weights make of it."""

import numpy as np
import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.needs import require
from rlgroup_frames._checks.queries import (
    ROLLOUT_KEY,
    count_steps,
    having,
    listing,
    one,
    short,
    worded,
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
from rlgroup_frames._words import clipped, percent, shown

_TRAINED = pl.col("masked").ne_missing(True)
_ERROR, _TOKENS = pl.col("logprob_error"), pl.col("response_tokens").fill_null(1).clip(1)
_IS_BROKEN = (~_ERROR.is_finite()).fill_null(False)
_IS_UNPAIRED = pl.col("surplus").is_not_null()
_IS_FAULT = pl.col("is_off") & (pl.col("cause") != "precision") | _IS_BROKEN | _IS_UNPAIRED
# A larger mean ratio comes from a few tokens, and its size tells nothing.
_LARGEST_TOLD = 1000
# Rounding that moves a probability by less than this share is not worth a note.
_VISIBLE = 0.01
_BY_CHANCE = 0.01
# A rollout with less weight than this is as good as lost. That share of such rollouts warns.
_LOST_WEIGHT, _MOST_LOST = 0.1, 0.1
_FEWEST_TELLING = 20


@check(
    "warning",
    "rollouts",
    needs={"grouped": [], "tokens": [], "mismatch": [], "rollout_mismatch": []},
    threshold=(1.05, "a step's mean of exp(abs(difference)), where no cause is found"),
)
def logprob_mismatch(t: Tables, threshold: float) -> Evidence:
    """Rollouts in which the trainer and the sampler disagree on the probability of the sampled
    tokens, or whose log-probabilities are not finite, are above 0 or differ in number. With
    per-token values, `cause` is `shift`, `temperature`, `top-p`, `stale-weights`, `placeholder`,
    `token`, `precision` or `unknown`. A clear cause warns however small the error is. `precision`
    is only info, as is a gap in validation alone.

    The update is off-policy without knowing it, and importance weights that come from wrong values
    add a bias of their own.

    When asynchronous sampling or quantisation is corrected by importance weights.

    Follow the advice for the cause. `rlgroup tokens` shows where the error lies.
    """
    rows = _list_compared(t)
    mean = (finite(_ERROR) * _TOKENS).sum() / _TOKENS.filter(_ERROR.is_finite()).sum()
    trained = rows.filter(_TRAINED).with_columns(step_error=mean.over(STEP_KEY))
    figures = ["logprob_error", "logprob_shift", "step_error", "data_source", "surplus"]
    kept = trained.select(*ROLLOUT_KEY, *PLACE, *figures, _TOKENS).collect()
    if kept.is_empty():
        return Evidence(0)
    found = pl.concat(_find_in_run(t, own, threshold) for own in kept.partition_by("run_id"))
    is_vast = finite(_ERROR) > _LARGEST_TOLD
    ratio = pl.when(is_vast).then(pl.lit(f"above {_LARGEST_TOLD:,}")).otherwise(short(_ERROR))
    detail = (
        pl.when(_IS_UNPAIRED)
        .then(worded("unequal lists: the trainer's length less the sampler's is {}", "surplus"))
        .otherwise(worded("ratio {}, signed mean difference {}", ratio, short("logprob_shift")))
    )
    told = ["is_off", "cause", "diagnosis", "advice"]
    return Evidence(len(kept), listing(found, detail, *figures, *told))


def _list_compared(t: Tables) -> pl.LazyFrame:
    """The rollouts with values from both sides. Those with unequal lists have a `surplus`."""
    unpaired = t["rollout_mismatch"].filter("is_unpaired").select(*IDENTITY, "surplus").collect()
    if unpaired.is_empty():
        require(t, {"grouped": ["logprob_error"]})
        return having(t, "logprob_error").with_columns(surplus=pl.lit(None, pl.Int64))
    rows = t["grouped"].join(
        unpaired.lazy(), IDENTITY, "left", nulls_equal=True, maintain_order="left"
    )
    return rows.filter(_ERROR.is_not_null() | _IS_UNPAIRED)


def _find_in_run(t: Tables, rows: pl.DataFrame, threshold: float) -> pl.DataFrame:
    """The evidence of one split: the first with a fault, and training comes first."""
    splits = rows.sort(~IS_TRAINING, maintain_order=True).partition_by("split")
    found = []
    for own in splits:
        found.append(_find_in_split(t, own, threshold))
        # Beside a fault, rounding is not worth a word.
        if len(faults := found[-1].filter(_IS_FAULT)):
            return faults
    return found[0]


def _find_in_split(t: Tables, rows: pl.DataFrame, threshold: float) -> pl.DataFrame:
    """The rollouts to cite. Those whose values are off have a `cause`, `diagnosis` and `advice`."""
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
        # The figures of all rollouts may show what a sample of tokens does not.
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
    """Those that show the fault, and of those that were not examined, the ones that are as bad."""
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
    # Whoever sets a threshold wants to hear of any mismatch above it.
    is_over = one(found, (pl.col("step_error") > threshold).any())
    is_asked_for = "logprob-mismatch" in t.settings.thresholds and is_over
    is_trained_on = one(found, IS_TRAINING.any())
    if not is_trained_on:
        words.message = f"In validation only: {words.message[0].lower()}{words.message[1:]}"
        words.action = (
            "Nothing is trained on these rollouts, and validation often samples with settings of "
            "its own. `rlgroup tokens --split validation` shows them."
        )
    if not (is_trained_on and one(found, _IS_FAULT.any())) and not is_asked_for:
        words.severity = "info"
    return words


def _describe_gap(t: Tables, off: pl.DataFrame) -> list[str]:
    parts = [off["diagnosis"][0]]
    if worst := one(off, pl.col("step_error").max()):
        ratio = f"above {_LARGEST_TOLD:,}" if worst > _LARGEST_TOLD else f"of {shown(worst)}"
        parts.append(f"The two sides differ by a mean ratio {ratio} in the worst step.")
    if source := _find_only_source(t, off):
        parts.append(f"It shows only in the source {clipped(source, 60)}.")
    return parts


def _find_only_source(t: Tables, found: pl.DataFrame) -> str | None:
    """The one data source of several that has all the evidence, if chance would hardly do that."""
    first: str | None = found["data_source"][0]
    is_its = pl.col("data_source").eq_missing(first)
    peers = having(t, "logprob_error").filter(pl.col("split").eq_missing(found["split"][0]))
    share = one(peers, is_its.mean())
    is_telling = share ** found.select(GROUP_KEY).n_unique() < _BY_CHANCE
    return first if is_telling and one(found, is_its.all()) else None


@check("warning", "rollouts", needs={"grouped": ["logprob_shift"], "examined": []})
def sequence_ratio(t: Tables, _: float) -> Evidence:
    """Sampled rollouts that an importance weight for the whole sequence nearly removes, if they are
    a tenth or more. The weight is any logged field that equals the product of the tokens' ratios.

    Small differences multiply over a response, so long responses get almost no weight or are
    masked, and the policy learns mostly from short ones.

    When dropping those rollouts is intended.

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
        lost = own.filter((weight < _LOST_WEIGHT) | ~_TRAINED & (log_ratio > 0))
        if len(lost) >= _MOST_LOST * len(own):
            field = pl.lit(name.removeprefix(PREFIX).partition(":")[2]).alias("field")
            detail = worded("weight {} for {} tokens", short(weight), "response_tokens")
            columns = [field, weight.alias("weight"), "response_tokens", "masked"]
            found.append(listing(lost, detail, *columns))
    if not has_weight:
        raise Skipped("no importance weights", "Log each rollout's weight as a field.")
    return Evidence(len(rows), pl.concat(found) if found else None)


def _is_ratio(rows: pl.DataFrame, name: str, log_ratio: pl.Expr) -> bool:
    """Whether a field equals the sequence's ratio where that is small, and so neither cap nor 1."""
    telling = rows.filter(log_ratio.is_between(-5, -0.5), pl.col(name) > 0)
    is_equal = (pl.col(name).log() - log_ratio).abs() < 0.1
    return len(telling) >= _FEWEST_TELLING and one(telling, is_equal.mean()) >= 0.9


@sequence_ratio.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    length = pl.col("response_tokens")
    rows = t["examined"].filter((pl.col("logprob_shift") * length).is_finite())
    lengths = rows.select(length).collect().to_series()
    shortest, longest = length <= lengths.quantile(0.25), length >= lengths.quantile(0.75)
    short_share, long_share = (
        percent(one(found, side.sum()) / one(rows, side.sum())) for side in (shortest, longest)
    )
    return Wording(
        f"Sequence-level importance weights leave {percent(len(found) / len(lengths))} of rollouts "
        f"masked or with a weight under {_LOST_WEIGHT:g}: {long_share} of the longest quarter, and "
        f"{short_share} of the shortest. `{clipped(found['field'][0], 60)}` is the product of the "
        "tokens' ratios between trainer and sampler."
    )
