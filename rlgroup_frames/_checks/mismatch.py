"""Checks on how far sampler and trainer disagree, why, and what importance weights make of it."""

import numpy as np
import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import ROLLOUT_KEY, having, height, listing, one, short, worded
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.causes.advice import ADVICE, NOT_FINITE, WITHOUT_TOKENS
from rlgroup_frames._measures.causes.growth import find_growth
from rlgroup_frames._measures.causes.loading import Examined, examine, load_tokens
from rlgroup_frames._measures.search.fields import PREFIX, with_fields
from rlgroup_frames._transforms.frames import GROUP_KEY, IDENTITY, PLACE, STEP_KEY, finite
from rlgroup_frames._words import clipped, counted, percent, shown

_TRAINED = pl.col("masked").ne_missing(True)
_ERROR, _TOKENS = pl.col("logprob_error"), pl.col("response_tokens").fill_null(1).clip(1)
_IS_BROKEN = ~_ERROR.is_finite()
# Rounding that moves a probability by less than this share is not worth a note.
_VISIBLE = 0.01
_BY_CHANCE = 0.01
# A rollout with less weight than this is as good as lost. That share of such rollouts warns.
_LOST_WEIGHT, _MOST_LOST = 0.1, 0.1
_FEWEST_TELLING = 20


@check(
    "warning",
    "rollouts",
    needs={"grouped": ["logprob_error"], "tokens": [], "mismatch": [], "rollout_mismatch": []},
    threshold=(1.05, "a step's mean of exp(abs(difference)), where no cause is found"),
)
def logprob_mismatch(t: Tables, threshold: float) -> Evidence:
    """Rollouts in which the trainer and the sampler disagree on the probability of the sampled
    tokens, or whose log-probabilities are not finite. With per-token values, `cause` is `shift`,
    `temperature`, `top-p`, `stale-weights`, `placeholder`, `token`, `precision` or `unknown`. A
    clear cause warns however small the error is, and `precision` is only info.

    The update is off-policy without knowing it, and importance weights that come from wrong values
    add a bias of their own.

    When asynchronous sampling or quantisation is corrected by importance weights.

    Follow the advice for the cause. `rlgroup tokens` shows where the error lies.
    """
    rows = having(t, "logprob_error")
    mean = (finite(_ERROR) * _TOKENS).sum() / _TOKENS.filter(_ERROR.is_finite()).sum()
    trained = rows.filter(_TRAINED).with_columns(step_error=mean.over(STEP_KEY))
    figures = ["logprob_error", "logprob_shift", "step_error", "data_source"]
    runs = trained.select(*ROLLOUT_KEY, *PLACE, *figures, _TOKENS).collect().partition_by("run_id")
    if not runs:
        return Evidence(height(rows))
    found = pl.concat(_find_in_run(t, own, threshold) for own in runs)
    detail = worded("ratio {}, signed mean difference {}", short(_ERROR), short("logprob_shift"))
    return Evidence(height(rows), listing(found, detail, *figures, "cause", "diagnosis"))


def _find_in_run(t: Tables, rows: pl.DataFrame, threshold: float) -> pl.DataFrame:
    """The rollouts to cite, each with the run's `cause`, and its `diagnosis` in words."""
    rows = rows.with_columns(is_over=(pl.col("step_error") > threshold) & (threshold < _ERROR))
    is_over, tokens = pl.col("is_over"), load_tokens(t, rows["run_id"][0])
    cited, cause, diagnosis = is_over, "unknown", None
    if len(tokens):
        examined = examine(tokens)
        cause, diagnosis = examined.diagnosis.cause, examined.diagnosis.finding
        if examined.diagnosis.chosen:
            cited = pl.lit(_find_affected(rows, examined))
        elif cause == "precision" and examined.pairs.error.mean() > _VISIBLE:
            cited = _ERROR.is_finite()
    if cause == "unknown" and rows["is_over"].any():
        # The figures of all rollouts may show what a sample of tokens does not.
        usable = rows.filter(_ERROR.is_finite(), _ERROR >= 1).drop_nulls("step")
        sizes = usable["response_tokens"].cast(pl.Float64).to_numpy()
        errors = np.log(usable["logprob_error"].to_numpy()) * sizes
        if growth := find_growth(usable["step"].to_numpy(), errors, sizes):
            cause, diagnosis = "stale-weights", f"{growth.finding}."
    is_cited = cited.fill_null(False)
    return rows.with_columns(
        cause=pl.when(is_cited).then(pl.lit(cause)).otherwise(pl.lit("unknown")),
        diagnosis=pl.when(is_cited).then(pl.lit(diagnosis, pl.String)),
    ).filter(is_cited | _IS_BROKEN)


def _find_affected(rows: pl.DataFrame, examined: Examined) -> pl.Series:
    """Those that the cure helps, and of those it was not tried on, the ones that are as bad."""
    helped = pl.col("is_helped")
    rows = rows.join(
        examined.list_rollouts(), IDENTITY, "left", nulls_equal=True, maintain_order="left"
    )
    source = pl.col("data_source").fill_null("")
    is_as_bad = (
        (finite(_ERROR).filter(~helped).max().fill_null(0) < _ERROR)
        & (finite(_ERROR).filter(helped).min() <= _ERROR)
        & source.is_in(source.filter(helped).implode())
    )
    return rows.select(helped.fill_null(is_as_bad)).to_series()


@logprob_mismatch.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    broken, off = (
        found.filter(_IS_BROKEN),
        found.filter(~_IS_BROKEN | (pl.col("cause") != "unknown")),
    )
    not_finite = (
        f"In {_count_steps(broken)} the sampler's or the trainer's log-probabilities are not all "
        "finite."
    )
    if off.is_empty() or (len(broken) and off["cause"][0] == "precision"):
        return Wording(not_finite, action=NOT_FINITE, count=len(broken))
    cause, diagnosis = off["cause", "diagnosis"].row(0)
    worst = one(off, pl.col("step_error").max())
    size = f"The probabilities differ by a mean ratio of {shown(worst)} in the worst step."
    parts = [diagnosis, size if worst else None]
    if cause == "unknown":
        size = (
            f"In {_count_steps(off)} the sampler and the trainer disagree on the tokens' "
            f"probabilities, by a mean ratio above {threshold:g} and at worst {shown(worst)}."
        )
        parts = [size, diagnosis]
    if source := _find_only_source(t, off):
        parts.append(f"It shows only in the source {clipped(source, 60)}.")
    words = Wording(" ".join(filter(None, [*parts, not_finite if len(broken) else None])))
    words.action = ADVICE[cause] if diagnosis else WITHOUT_TOKENS
    # Whoever sets a threshold wants to hear of any mismatch above it.
    is_asked_for = "logprob-mismatch" in t.settings.thresholds and worst > threshold
    if cause == "precision" and not is_asked_for:
        words.severity = "info"
    return words


def _find_only_source(t: Tables, found: pl.DataFrame) -> str | None:
    """The one data source of several that has all the evidence, if chance would hardly do that."""
    first: str | None = found["data_source"][0]
    is_its = pl.col("data_source").eq_missing(first)
    share = one(having(t, "logprob_error"), is_its.mean())
    is_telling = share ** found.select(GROUP_KEY).n_unique() < _BY_CHANCE
    return first if is_telling and one(found, is_its.all()) else None


def _count_steps(rows: pl.DataFrame) -> str:
    return counted(rows.select(STEP_KEY).n_unique(), "step")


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
