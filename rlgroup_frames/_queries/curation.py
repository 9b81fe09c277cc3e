"""Which prompts to keep, retire or review, and what retiring them would have cost."""

from pathlib import Path

import polars as pl

from rlgroup_frames._checks import CHECKS
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._leads.verdict import judge
from rlgroup_frames._queries.questions import preview_questions
from rlgroup_frames._tables.answers import IS_JUDGED
from rlgroup_frames._tables.runs import choose_length_column
from rlgroup_frames._tables.scales import DEFAULT_THRESHOLD, is_poor_pass
from rlgroup_frames._transforms.frames import (
    GROUP_KEY,
    IDENTITY,
    TOLERANCE,
    count,
    select_training,
    succeeds,
    total,
)
from rlgroup_frames._transforms.success import PROMPT_KEY, pool_exposures

# The fewest rollouts needed to retire a prompt, and to call it unsolved.
_LEAST_TO_RETIRE, _LEAST_TO_REVIEW = 2, 8
_HARDLY_ANY = 0.02
_UNSEPARATED = "the success threshold does not separate its good and bad rollouts"
_EXPOSURE_KEY = [*GROUP_KEY, *PROMPT_KEY[1:]]
_IN_ORDER = ["step", "run_id", "group_id", "_solo"]


def curate(data: Catalog, retire_at: float, last: int | None = None) -> pl.DataFrame:
    _check_options(data, retire_at, last)
    seen = _load_exposures(data)
    if last:
        seen = seen.filter((pl.len() - pl.int_range(pl.len()) <= last).over("run_id", *PROMPT_KEY))
    doubts = seen.group_by(PROMPT_KEY).agg(
        pl.col("n_doubtful", "n_poor", "n_right").sum(), pl.col("threshold_fits").all()
    )
    rate, n, trend = pl.col("pass_rate"), pl.col("n_scored"), pl.col("trend")
    figures = pl.format("pass rate {} in {} rollouts", rate.round(2), n)
    varies = pl.col("n_mixed") > 0
    right = pl.col("n_right")
    unfit = ~pl.col("threshold_fits")
    out_of_reach = (unfit | _is_out_of_reach(data)) & (varies | (right > 0))
    doubtful, solved = pl.col("n_doubtful"), (rate * n).round().cast(pl.Int64)
    good = solved - pl.col("n_poor")
    still_teaches = _is_graded(data, n - solved, pl.col("n_mixed"), pl.col("n_exposures"))
    retired = _is_retired(good / n, n, retire_at) & ~still_teaches
    graded = _is_retired(rate, n, retire_at) & ~retired
    is_suspicious = retired & ~_is_retired((good - doubtful) / n, n, retire_at)
    misfits = graded | (pl.col("n_poor") > 0) | ((rate == 0) & out_of_reach)
    figures = pl.when(misfits).then(pl.lit(_UNSEPARATED)).otherwise(figures)
    cases = [
        (trend == "unscored", "review", pl.lit("never scored")),
        (trend == "regressing", "review", "regressing: " + figures),
        (is_suspicious, "review", pl.format("{} of {} passes are suspicious", doubtful, solved)),
        (retired, "retire", figures),
        (graded | ((rate == 0) & out_of_reach), "keep", pl.lit(_UNSEPARATED)),
        (
            (rate == 0) & (right > 0),
            "review",
            pl.format("{} of {} rollouts are right, but none passed", right, n),
        ),
        ((rate == 0) & (n >= _LEAST_TO_REVIEW), "review", pl.format("unsolved in {} rollouts", n)),
        (trend == "learning", "keep", "learning: " + figures),
        (pl.lit(True), "keep", figures),
    ]
    by_text = pl.when(pl.col("task_id").is_null()).then("prompt_key")
    texts = (
        data.scan("rollouts")
        .select(*PROMPT_KEY[:3], "prompt", "reference", prompt_key=by_text)
        .group_by(PROMPT_KEY)
        .first()
    )
    decided = (
        pool_exposures(seen.lazy())
        .join(doubts.lazy(), PROMPT_KEY, "left", nulls_equal=True, maintain_order="left")
        .with_columns(
            decision=pl.coalesce(pl.when(case).then(pl.lit(word)) for case, word, _ in cases),
            reason=pl.coalesce(pl.when(case).then(reason) for case, _, reason in cases),
            pass_rate=pl.when(~misfits).then(rate),
        )
        .drop("n_poor", "n_right", "threshold_fits")
    )
    leading = ["decision", "reason", "task_id", "prompt", "reference"]
    joined = decided.join(texts, PROMPT_KEY, "left", nulls_equal=True, maintain_order="left")
    prompts = joined.select(*leading, pl.exclude(leading)).collect()
    return prompts.with_columns(
        pl.Series("question", preview_questions(list(prompts["prompt"])), pl.String)
    )


def backtest(data: Catalog, retire_at: float, last: int | None = None) -> pl.DataFrame:
    _check_options(data, retire_at, last)
    prompt = ["run_id", *PROMPT_KEY]
    names = ["n_scored", "n_solved", "n_doubtful", "n_poor", "mixed", "groups"]
    so_far = pl.col(names).cast(pl.Float64).cum_sum()
    if last:
        so_far -= so_far.shift(last, fill_value=0)
    steps = (
        _load_exposures(data)
        .lazy()
        .with_columns(groups=1)
        .with_columns(so_far.over(prompt).name.prefix("judged_"))
        .group_by(*prompt, "step")
        .agg(
            pl.col("n_rollouts", "mixed", "groups").sum(),
            pl.col("^judged_.*$").last(),
            spent=total(pl.col(choose_length_column(data))),
        )
        .sort("step")
    )
    n, solved, doubtful, poor, mixed, groups = (pl.col(f"judged_{name}").shift(1) for name in names)
    graded = _is_graded(data, n - solved, mixed, groups)
    # Retirement is permanent, because a retired prompt is never sampled again.
    trusted_rate = (solved - doubtful - poor) / n
    retired = (
        (_is_retired(trusted_rate, n, retire_at) & ~graded).fill_null(False).cum_max().over(prompt)
    )
    gone = pl.col("gone")
    return (
        steps.with_columns(gone=retired)
        .group_by("run_id")
        .agg(
            n_groups=pl.col("groups").sum().cast(pl.Int64),
            groups_skipped=count(pl.col("groups") * gone),
            rollouts_saved=count(pl.col("n_rollouts") * gone),
            generation_saved=((pl.col("spent") * gone).sum() / pl.col("spent").sum()).fill_nan(
                None
            ),
            n_informative=count(pl.col("mixed")),
            informative_lost=count(pl.col("mixed") * gone),
        )
        .sort("run_id")
        .collect()
    )


def export(prompts: pl.DataFrame, path: Path) -> None:
    """Write Parquet, or CSV with cells escaped so that spreadsheets run none as a formula."""
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise RlgroupError(f"{path} must end in .parquet or .csv.")
    with path.open("wb") as file:
        if path.suffix.lower() == ".parquet":
            prompts.write_parquet(file)
            return
        lists = [name for name, dtype in prompts.schema.items() if dtype.is_nested()]
        items = pl.element().cast(pl.String).fill_null("null")
        flat = prompts.with_columns(
            pl.format("[{}]", pl.col(n).list.eval(items).list.join(", ")).alias(n) for n in lists
        )
        flat = flat.with_columns(pl.col(pl.String).str.replace(r"^(\s*[=+\-@]|[\t\r])", "'${1}"))
        # Quoted, so that a spreadsheet that splits on semicolons cannot start a cell mid-text.
        flat.write_csv(file, quote_style="non_numeric")


def _load_exposures(data: Catalog) -> pl.DataFrame:
    """A row per use of a prompt in training, oldest first.

    `n_poor` counts passes in the lower half of the reward scale, `n_doubtful` suspicious passes,
    and `n_right` answers that match the reference.
    """
    seen = select_training(data.frame("exposures")).with_row_index("_solo").sort(_IN_ORDER)
    poor = data["grouped"].filter(_is_poor(data)).select(*_EXPOSURE_KEY).collect()
    seen = _count_passes(seen, poor, "n_poor", pl.col("n_solved"))
    others = pl.col("n_solved") - pl.col("n_poor")
    seen = _count_passes(seen, _find_suspicious_passes(data), "n_doubtful", others)
    right = data["answers"].filter("matches_reference").group_by(GROUP_KEY).len("n_right")
    seen = seen.join(right.collect(), GROUP_KEY, "left", nulls_equal=True, maintain_order="left")
    is_alone = pl.col("group_id").is_not_null() & (pl.len().over(GROUP_KEY) == 1)
    return seen.with_columns(n_right=pl.when(is_alone).then("n_right").fill_null(0))


def _count_passes(
    seen: pl.DataFrame, passes: pl.DataFrame, name: str, room: pl.Expr
) -> pl.DataFrame:
    """Add the column `name`: how many of `passes` are in each row, up to its `room`.

    Rollouts without a group have a row each but the same key, so that key's count is spread over
    their rows.
    """
    counts = (
        passes.with_columns(prompt_key=pl.when(pl.col("task_id").is_null()).then("prompt_key"))
        .group_by(_EXPOSURE_KEY)
        .agg(pl.len().cast(pl.Int64).alias(name))
    )
    left = pl.col(name).fill_null(0) - (room.cum_sum() - room).over(_EXPOSURE_KEY)
    joined = seen.join(counts, _EXPOSURE_KEY, "left", nulls_equal=True, maintain_order="left")
    return joined.with_columns(left.clip(0, room).alias(name))


def _has_own_threshold(data: Catalog) -> bool:
    return data.settings.success_threshold != DEFAULT_THRESHOLD


def _is_poor(data: Catalog) -> pl.Expr:
    return pl.lit(False) if _has_own_threshold(data) else is_poor_pass()


def _is_graded(data: Catalog, failures: pl.Expr, mixed: pl.Expr, groups: pl.Expr) -> pl.Expr:
    """Whether a prompt's rollouts differ in quality, in a way that the default threshold misses.

    They do if all its groups are mixed, and it has too few failures to be the reason.
    """
    return pl.lit(False) if _has_own_threshold(data) else (mixed == groups) & (failures < mixed)


def _is_out_of_reach(data: Catalog) -> bool:
    """Whether even good responses score below the success threshold, as with many judges."""
    passes = data["exposures"].select(pl.sum("n_solved") / pl.sum("n_scored")).collect().item()
    outcome, right = pl.col("outcome"), pl.col("matches_reference")
    if_right, if_wrong = (
        data["answers"]
        .select(right=outcome.filter(right).median(), wrong=outcome.filter(~right).median())
        .collect()
        .row(0)
    )
    if if_right is None or if_wrong is None:
        return bool(passes < _HARDLY_ANY)
    return bool(passes == 0 or if_wrong < if_right < data.settings.success_threshold - TOLERANCE)


def _find_suspicious_passes(data: Catalog) -> pl.DataFrame:
    """Rollouts that passed with a wrong answer, with no answer, or with a suspected hack.

    An answer that matches the reference is never suspicious.
    """
    right = pl.col("matches_reference")
    answers = data["answers"].select(
        *IDENTITY,
        is_right=right.fill_null(False) | pl.col("right_in_another_form").fill_null(False),
        is_wrong=~right | (IS_JUDGED & pl.col("answer").is_null()),
    )
    unproven = (
        data["grouped"]
        .filter(succeeds(pl.col("success"), data.settings.success_threshold), ~_is_poor(data))
        .select(*dict.fromkeys([*IDENTITY, *GROUP_KEY, *PROMPT_KEY]))
        .join(answers.unique(IDENTITY), IDENTITY, "left", nulls_equal=True)
        .filter(~pl.col("is_right").fill_null(False))
        .with_columns(pl.col("is_wrong").fill_null(False))
        .collect()
    )
    if unproven["is_wrong"].all():
        return unproven
    suspects = data.frame("suspicions").select("run_id", "data_source", "pattern").rows()
    suspects += [(lead.run_id, lead.data_source, None) for lead in _find_reward_leads(data)]
    uses = [
        (pl.col("run_id") == run_id)
        & (pl.lit(source is None) | pl.col("data_source").eq_missing(source))
        & (pl.col("response").str.contains(pattern) if pattern else pl.lit(True))
        for run_id, source, pattern in suspects
    ]
    hacks = data.scan("rollouts").filter(pl.any_horizontal(pl.lit(False), *uses)).select(IDENTITY)
    hacked = unproven.filter(~pl.col("is_wrong")).join(
        hacks.collect(), IDENTITY, "semi", nulls_equal=True
    )
    return pl.concat([unproven.filter("is_wrong"), hacked])


def _find_reward_leads(data: Catalog) -> list[Lead]:
    """The warnings that the run rewards something other than the task."""
    # `suspicions` already covers rewarded phrases. That check runs here only so that its symptoms
    # merge into it, and do not count as leads of their own.
    names = ["rewarded-phrase", "rewarded-behavior", "broken-rule"]
    checks = [CHECKS[name] for name in names if name not in data.settings.ignore]
    return [
        lead
        for lead in judge(data, checks).leads
        if lead.severity != "info"
        if lead.check == "rewarded-behavior"
        or (lead.check == "broken-rule" and "reward" in (lead.measure or ""))
    ]


def _is_retired(rate: pl.Expr, n: pl.Expr, retire_at: float) -> pl.Expr:
    return (n >= _LEAST_TO_RETIRE) & (rate >= retire_at - TOLERANCE)


def _find_unordered_run(data: Catalog, last: int) -> str | None:
    """A run that has no steps to show which of a prompt's groups are the latest, if any."""
    drawn = pl.len().over("run_id", *PROMPT_KEY)
    stepless = data["exposures"].filter(pl.col("step").is_null(), drawn > last).select("run_id")
    runs = stepless.head(1).collect()
    return runs.item() if len(runs) else None


def _check_options(data: Catalog, retire_at: float, last: int | None) -> None:
    if last is not None and (not isinstance(last, int) or last < 1):
        raise RlgroupError(f"The number of latest groups (--last) must be 1 or more, not {last}.")
    if last and (unordered := _find_unordered_run(data, last)):
        raise RlgroupError(
            f"{unordered} has no steps, so a prompt's latest "
            "groups are unknown. Leave out --last, or give --column step=FIELD a counter that "
            "runs through the whole run."
        )
    if not 0 < retire_at <= 1:
        raise RlgroupError(
            f"The pass rate for retiring must be above 0 and at most 1, not {retire_at}."
        )
    if data.frame("prompts").is_empty():
        raise RlgroupError(
            "The log names no prompts or tasks. Map one with --column task_id=FIELD."
        )
