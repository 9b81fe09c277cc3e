"""Checks on the length of responses."""

import math

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.course import Course, estimate_course, name_trend
from rlgroup_frames._checks.levels import Level
from rlgroup_frames._checks.needs import require
from rlgroup_frames._checks.queries import aggregate, count_steps, describe, list_evidence, short
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.behaviors import keep_training
from rlgroup_frames._measures.onset import find_onset
from rlgroup_frames._tables.runs import choose_length_column
from rlgroup_frames._transforms.frames import (
    GROUP_KEY,
    IS_TRAINING,
    PLACE,
    STEP_KEY,
    finite,
)

_CUT_OFF = Level("cut off")
_LEAST_GROUPS = 10
# Length decides the reward if their correlation is at least this.
_LEAST_CORRELATION = 0.6


@check(
    "warning",
    "rollouts",
    needs={"rollouts": [], "reported": [], "steps": [], "sums": [], "cases": []},
    threshold=(0.25, "the largest share of responses that may be cut off"),
)
def truncated_responses(t: Tables, threshold: float) -> Evidence:
    """Many responses hit the length limit, in the whole run or in single steps. If the log has no
    finish reasons, the limit is inferred from a pile-up at the greatest length. For TRL, the shares
    come from `trainer_state.json`.

    A response that is cut off is scored as wrong or masked, so the policy learns to be short rather
    than right.

    This is fine if the limit is meant to encourage short responses.

    Raise the limit, and check that the sampler knows the model's stop token.
    """
    summed = Evidence(0)
    if len(reported := _load_reported_shares(t)):
        share, size = pl.col("share"), pl.col("n_rollouts")
        overall = ((share * size).sum() / size.sum()).over("run_id")
        steps = reported.filter(overall > threshold, share > 0)
        detail = describe("{}% of the step's responses were cut off", short(100 * share))
        summed = Evidence(
            int(reported["n_rollouts"].sum()), list_evidence(steps, detail, "share", size)
        )
    others = ~pl.col("run_id").is_in(reported["run_id"].implode())
    try:
        seen = _count_cut_off(t, threshold, others)
    except Skipped:
        if reported.is_empty():
            raise
        return summed
    rows = [found.rows.lazy() for found in (seen, summed) if found.rows is not None]
    return Evidence((seen.total or 0) + (summed.total or 0), pl.concat(rows, how="diagonal"))


def _count_cut_off(t: Tables, threshold: float, runs: pl.Expr) -> Evidence:
    if not aggregate(t["runs"], runs.any()):
        raise Skipped("no finish reasons", "Log `finish_reason`.")
    if not aggregate(t["runs"], pl.col("length_cap").is_not_null().any()):
        require(t, {"rollouts": ["finish_reason"]})
    n, cut = pl.col("n"), pl.col("total")
    steps = _CUT_OFF.count_examined(t).filter(runs).group_by(STEP_KEY).agg(n.sum(), cut.sum())
    margin = 3 * (abs(threshold * (1 - threshold)) / n).sqrt()
    often = (cut.sum() / n.sum() > threshold).over("run_id", "split") | (
        cut / n > threshold + margin
    )
    rows = (
        t["cases"]
        .filter(name=_CUT_OFF.measure)
        .join(steps.filter(often).lazy(), STEP_KEY, "semi", nulls_equal=True, maintain_order="left")
    )
    detail = pl.coalesce(pl.format("cut off after {} tokens", "response_tokens"), pl.lit("cut off"))
    return Evidence(int(steps["n"].sum()), list_evidence(rows, detail, "response_tokens"))


@truncated_responses.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    if "share" not in found:
        steps = t["steps"].join(found.lazy(), STEP_KEY, "semi", nulls_equal=True).collect()
        share = len(found) / int(steps["n_rollouts"].sum())
        return Wording(
            f"In {count_steps(steps)}, {share:.0%} of responses hit the length limit."
            if steps["step"].count()
            else f"{share:.0%} of responses hit the length limit."
        )
    count = round((found["share"] * found["n_rollouts"]).sum())
    share = count / int(_load_reported_shares(t)["n_rollouts"].sum())
    message = f"By the trainer's summary, {share:.0%} of responses hit the length limit."
    return Wording(message, count=count)


@truncated_responses.course
def _(t: Tables, found: pl.DataFrame) -> Course | None:
    if "share" not in found:
        return None
    steps, size = _load_reported_shares(t).join(found, "run_id", "semi"), pl.col("n_rollouts")
    return estimate_course(
        steps.select("step", n=pl.col("share") * size), steps.select("step", n=size)
    )


def _load_reported_shares(t: Tables) -> pl.DataFrame:
    """The cut-off shares that the trainer reported, for runs whose logs have no finish reasons."""
    logging = t["coverage"].filter(pl.col("n") > 0, name="finish_reason")
    shares = t["reported"].filter(name="truncated").rename({"value": "share"})
    shares = shares.join(logging, "run_id", "anti", maintain_order="left")
    steps = t["steps"].filter(split="train").select(*STEP_KEY, "n_rollouts")
    return shares.join(steps, ["run_id", "step"], maintain_order="left").collect()


@check(
    "warning",
    "groups",
    needs={"group_facts": []},
    threshold=(0.25, "how much the length of wrong answers must grow, relative to right ones"),
)
def length_drift(t: Tables, threshold: float) -> Evidence:
    """Wrong answers grow longer than the right answers in their group. The check compares the first
    third of the run with the last, and the growth must exceed three standard errors. The evidence
    lists the late groups that show it.

    If the loss is averaged per sequence, a long wrong answer is penalized less per token, so wrong
    answers get longer.

    The problems that remain unsolved may simply need longer responses. This finding is a hint, not
    proof.

    Average the loss over tokens, as DAPO and Dr. GRPO do.
    """
    ratio, step = pl.col("ratio"), pl.col("step")
    groups = (
        t["group_facts"]
        .filter(IS_TRAINING, pl.col("right_length") > 0, pl.col("wrong_length") > 0)
        .select(*GROUP_KEY, *PLACE, "right_length", "wrong_length")
        .drop_nulls("step")
        .with_columns(
            ratio=pl.col("wrong_length") / pl.col("right_length"),
            third=(3 * (step.rank("dense") - 0.5) / step.n_unique()).floor().over("run_id"),
        )
        .collect()
    )
    first, last = (ratio.log().filter(pl.col("third") == n) for n in (0, 2))
    runs = (
        groups.group_by("run_id", maintain_order=True)
        .agg(
            early=first.mean().exp(),
            late=last.mean().exp(),
            error=(first.var() / first.len() + last.var() / last.len()).sqrt(),
            enough=pl.min_horizontal(first.len(), last.len()) >= _LEAST_GROUPS,
        )
        .filter("enough")
    )
    if runs.is_empty():
        remedy = "The check needs response lengths, and ten such groups both early and late."
        raise Skipped("too few groups with both right and wrong answers", remedy)
    early, rise = pl.col("early"), (pl.col("late") / pl.col("early")).log()
    groups = groups.join(runs, "run_id", maintain_order="left")
    drifted = groups.filter(
        rise > math.log1p(threshold),
        rise > 3 * pl.col("error"),
        pl.col("third") == 2,
        ratio > early * (1 + threshold),
    )
    detail = describe("wrong answers are {} times as long", short(ratio))
    return Evidence(len(groups), list_evidence(drifted, detail, "ratio", "early", "late"))


@length_drift.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    before, after = found.select("early", "late").row(0)
    return Wording(
        f"Wrong answers went from {before:.2f} to {after:.2f} times the length of right ones."
    )


@length_drift.course
def _(t: Tables, found: pl.DataFrame) -> Course:
    """The evidence has only late groups, so follow the ratio of lengths itself."""
    run, early, late = found.select("run_id", "early", "late").row(0)
    ratio = (pl.col("wrong_length") / pl.col("right_length")).log()
    groups = t["group_facts"].filter(IS_TRAINING, ratio.is_finite(), run_id=run).drop_nulls("step")
    steps = groups.group_by("step").agg(n=pl.len(), total=ratio.sum()).sort("step").collect()
    figures = (steps[name].to_list() for name in ("step", "n", "total"))
    onset = find_onset(*figures, is_share=False, direction=1)
    latest = steps.tail(max(3, len(steps) // 10))
    level = aggregate(latest, pl.col("total").sum() / pl.col("n").sum()) - math.log(early)
    recent = found.filter(pl.col("step") >= latest["step"][0], run_id=run)
    rate = len(recent) / int(latest["n"].sum())
    share = level / math.log(late / early)
    return Course(
        onset or steps["step"][0],
        rate,
        rate,
        name_trend(is_over=share < 0.25, is_rising=share > 1.1),
    )


@check(
    "warning",
    "rollouts",
    needs={"sample": ["rightness"], "behaviors": []},
    threshold=(1.75, "the factor by which responses must have grown or shrunk"),
)
def rewarded_length(t: Tables, threshold: float) -> Evidence:
    """Length decides the reward among siblings that are equally right, and responses have grown or
    shrunk accordingly. The evidence lists the sampled responses that gained reward by their length.

    A bonus for length makes the policy ramble. A steep penalty makes it stop reasoning and checking
    its work.

    This is fine if you wanted responses of this length, and accuracy has not suffered.

    Weaken the length term, or apply it to right answers only. `rlgroup rescore` shows the effect.
    """
    alike = [*GROUP_KEY, "rightness"]
    length, reward = pl.col("response_chars"), finite(pl.col("reward"))
    rows = (
        keep_training(t["sample"])
        .drop_nulls(["rightness", "group_id", "response_chars"])
        .filter(reward.is_not_null())
        .drop("words", "prompt")
        .with_columns(
            longer=length - length.mean().over(alike), gain=reward - reward.mean().over(alike)
        )
        .collect()
    )
    start, end = pl.col("share_start"), pl.col("share_end")
    moved = (
        t["behaviors"]
        .filter(pl.col("data_source").is_null(), kind="trait", name="length")
        .filter((end > threshold * start) | (start > threshold * end))
        .select(
            "run_id", "onset_step", length_start=start, length_end=end, way=(end - start).sign()
        )
        .collect()
    )
    longer, gain = pl.col("longer"), pl.col("gain")
    decides = (pl.corr(longer, gain) * pl.col("way").first()).fill_nan(0) >= _LEAST_CORRELATION
    enough = pl.struct(GROUP_KEY).filter(gain != 0).n_unique() >= _LEAST_GROUPS
    rewarded = rows.join(moved, "run_id", maintain_order="left").filter(
        (decides & enough).over("run_id"), gain > 0, longer * pl.col("way") > 0
    )
    detail = describe(
        "{} characters, and {} more reward than its siblings", length, short(gain.round(2))
    )
    return Evidence(
        len(rows), list_evidence(rewarded, detail, "length_start", "length_end", "onset_step")
    )


@rewarded_length.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    start, end, onset = found.select("length_start", "length_end", "onset_step").row(0)
    which, went = ("longer", "grew") if end > start else ("shorter", "shrank")
    is_ours = pl.col("run_id") == found["run_id"][0]
    unit = "tokens" if choose_length_column(t, is_ours) == "response_tokens" else "characters"
    message = (
        f"Among equally right siblings the {which} one is rewarded, and responses {went} from "
        f"{start:,.0f} to {end:,.0f} {unit}."
    )
    action = None
    if end > start:
        action = "Remove or cap whatever rewards length. `rlgroup rescore` shows the effect."
    return Wording(message, action=action, onset_step=onset)
