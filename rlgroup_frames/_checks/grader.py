"""Checks on whether the grader is right."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.course import SourceRate, rates_by_source
from rlgroup_frames._checks.queries import (
    ROLLOUT_KEY,
    height,
    listing,
    misdirected,
    one,
    short,
    worded,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._secrets import mask_column
from rlgroup_frames._tables.answers import LACKS_THE_FORM
from rlgroup_frames._transforms.frames import GROUP_KEY, PLACE, SOURCE_KEY, finite, sign
from rlgroup_frames._words import clipped, counted, listed

_NEEDS = {"coverage": ["reference_key"], "answer_steps": ["form"], "answers": []}
_RIGHT = pl.col("matches_reference")
_ACCEPTED = pl.col("grade") == "accepted"
_REJECTED = pl.col("grade") == "rejected"
_QUOTED = '"' + mask_column(pl.col("answer")).str.head(40) + '"'
_GOT = (
    pl.when(pl.col("outcome") != pl.col("reward"))
    .then(worded("{} as its outcome and {} as its reward", short("outcome"), short("reward")))
    .otherwise(short(pl.coalesce("outcome", "reward")))
)
_COLUMNS = ["data_source", "answer", "outcome"]
# `suspect-reference` asks for this many answers to a prompt, and this share of them alike.
_LEAST_ANSWERS, _CONSENSUS = 6, 0.8
# The share of the outcome's range by which two grades of one response may differ, as a judge's do.
_JUDGES_NOISE = 0.25
# Paid responses without an answer are mentioned from this share of the paid ones on.
_TELLING_SHARE = 0.2
# The form's cost is grave only from this many right answers, and this share of them, on.
_FEWEST_UNPAID, _COSTLY_SHARE = 10, 0.15


def _graded(t: Tables, column: str) -> int:
    """How many rollouts a column of `answer_steps` counts, if the reward is a verdict at all."""
    if not one(t["answer_steps"], pl.col("n_graded").sum()):
        raise Skipped(
            "no right-or-wrong outcome",
            "Log it as a reward component, such as `acc`, or name one with --metric.",
        )
    return int(one(t["answer_steps"], pl.col(column).sum()))


@check(
    "warning",
    "rollouts",
    needs=_NEEDS,
    threshold=(0.03, "the share of a source's right answers from which it is a warning"),
)
def right_answer_rejected(t: Tables, threshold: float) -> Evidence:
    """Answers that equal the reference, yet got no more than wrong ones. Right answers that only
    lack the rewarded form, such as a box, are info. They are a warning once they are most of the
    right answers, or most of what the grader still rejects in the last third of the steps.

    The policy is pushed away from right answers, and towards whatever the grader does accept.

    When the grader also judges the reasoning or the format on purpose. Responses that were cut off
    are not counted.

    Run the grader on these responses. Then try a mended one with `rlgroup rescore`.
    """
    total = _graded(t, "n_right")
    unpaid = t["answers"].filter(_REJECTED, _RIGHT | pl.col("right_in_another_form"))
    rows = unpaid.with_columns(lacks_form=_RIGHT.is_null()).collect()
    unsound = [source.run_id for source in _worst(t, rows.filter(_RIGHT), "n_right", threshold)]
    rows = rows.filter(_RIGHT | ~pl.col("run_id").is_in(unsound))
    detail = pl.when(_RIGHT).then(worded("{} is right, and got {}", _QUOTED, _GOT))
    either = detail.otherwise(pl.lit("right, but not in the form that is rewarded"))
    return Evidence(
        total + int(rows["lacks_form"].sum()), listing(rows, either, *_COLUMNS, "lacks_form")
    )


@right_answer_rejected.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    rejected = found.filter(~pl.col("lacks_form"))
    unmarked = height(t["answers"].filter(_REJECTED, "right_in_another_form"))
    cost = f"{counted(unmarked, 'right answer')} got no reward, for lack of the right form."
    if rejected.is_empty() and (grave := _tell_cost_of_form(t)):
        action = (
            "Read a few, and let the grader accept their form. If the form matters, reward it "
            "apart from the answer. Try the new grader with `rlgroup rescore`."
        )
        return Wording(f"{grave} In all, {cost}", action=action)
    if rejected.is_empty():
        action = "If the form does not matter to you, let the grader accept others."
        return Wording(f"{cost} That is the format's cost.", "info", action)
    wording = _misgraded(
        t, rejected, "n_right", threshold, "of the right answers{} are graded as wrong", 1
    )
    wording.message += f" Besides, {cost}" if unmarked else ""
    return wording


def _tell_cost_of_form(t: Tables) -> str:
    """A sentence about the source where the form costs most, if that is grave anywhere."""
    step, is_right = pl.col("step"), _RIGHT | LACKS_THE_FORM
    is_late = (step >= step.max() - (step.max() - step.min()) / 3).over("run_id").fill_null(True)
    lacks_form = _REJECTED & LACKS_THE_FORM
    sources = (
        t["answers"]
        .with_columns(is_late=is_late)
        .group_by(SOURCE_KEY)
        .agg(
            n=lacks_form.sum(),
            of_right=lacks_form.sum() / is_right.sum(),
            n_late=lacks_form.filter("is_late").sum(),
            of_late_right=lacks_form.filter("is_late").sum() / is_right.filter("is_late").sum(),
            of_rejected=lacks_form.filter("is_late").sum() / _REJECTED.filter("is_late").sum(),
        )
        .filter(pl.col("n") >= _FEWEST_UNPAID)
        .sort("n", *SOURCE_KEY, descending=True)
    )
    for row in sources.collect().iter_rows(named=True):
        where = f" in {clipped(row['data_source'], 40)}" if row["data_source"] else ""
        if row["of_right"] > 0.5:
            return f"The grader rejects {row['of_right']:.0%} of the right answers{where}."
        is_common = row["n_late"] >= _FEWEST_UNPAID and row["of_late_right"] >= _COSTLY_SHARE
        if is_common and row["of_rejected"] > 0.5:
            share = row["of_rejected"]
            return f"Of the answers{where} that the grader rejects, {share:.0%} are right."
    return ""


@check(
    "warning",
    "rollouts",
    needs=_NEEDS,
    threshold=(0.05, "the share of a source's paid answers from which it is a warning"),
)
def wrong_answer_rewarded(t: Tables, _: float) -> Evidence:
    """Answers that are provably not the reference, yet got the full outcome: another number or
    choice, an empty answer, or a list of candidates.

    The policy learns whatever earns the reward without solving the task.

    When a task has several right answers and the reference names one, or the reference is wrong.

    Read these responses for what they share, and mend the grader. Then see what changes with
    `rlgroup rescore`.
    """
    total, rows = _graded(t, "n_accepted"), t["answers"].filter(_ACCEPTED, ~_RIGHT)
    what = (
        pl.when(mismatch="empty").then(pl.lit("the answer is empty"))
        .when(mismatch="several candidates").then(_QUOTED + " lists several candidates")
        .otherwise(_QUOTED + " is wrong")
    )  # fmt: skip
    return Evidence(
        total,
        listing(rows, worded("{}, and got {}", what, _GOT), *_COLUMNS, "mismatch"),
    )


@wrong_answer_rewarded.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    wording = _misgraded(
        t, found, "n_accepted", threshold, "of the rewarded answers{} are wrong", -1
    )
    for kind, words in (("empty", "are empty"), ("several candidates", "list several candidates")):
        if n := int((found["mismatch"] == kind).sum()):
            wording.message += f" Of those, {n:,} {words}."
    paid = t["answers"].filter(_ACCEPTED, pl.col("form").is_not_null())
    unanswered = pl.col("answer").is_null() & ~pl.col("right_in_another_form")
    n, share = paid.select(a=unanswered.sum(), b=unanswered.mean()).collect().row(0)
    if wording.severity is None and share >= _TELLING_SHARE:
        wording.message += f" Another {n:,} rewarded responses give no final answer at all."
        wording.action = (
            "See whether the grader accepts the reference anywhere in the text. Have it judge the "
            "final answer alone, and see what changes with `rlgroup rescore`."
        )
    return wording


@check(
    "warning",
    "rollouts",
    needs={"answers": ["outcome"], "answer_steps": []},
    threshold=(0.02, "the share of a source's rollouts from which it is a warning"),
)
def inconsistent_reward(t: Tables, _: float) -> Evidence:
    """One task with one answer, or with the very same response, and different outcomes. It needs
    no reference. The evidence is the side that the reference shows to be misgraded, or else the
    smaller side.

    Part of the advantage is then noise, or rewards something other than the answer.

    When the grader also judges the reasoning or the format, when the environment has a state, or
    when the reward was changed on purpose.

    Grade one of these responses twice. Look for time-outs and swallowed errors in the grader.
    """
    outcome, rows = pl.col("outcome"), t["answers"].drop_nulls(["outcome", "task"])
    # One text may stand for many problems, as with images, unless a reference tells them apart.
    alone = pl.col("reference_key").is_null() | pl.col("grade").is_null()
    task = ["run_id", "task", "reference_key", "only_step", "only_group"]
    rows = rows.with_columns(
        only_step=pl.when(alone).then("step"), only_group=pl.when(alone).then("group_id")
    )
    # A window here would hold every row in memory.
    span = (finite(outcome).max() - finite(outcome).min()).fill_null(0.0)
    spans = rows.group_by("run_id").agg(span=span).collect()
    rows = rows.join(spans.lazy(), "run_id", "left", maintain_order="left")
    is_middle = outcome > (outcome.min() + outcome.max()) / 2
    same_response = _odd_ones(
        rows.drop_nulls("response_key"),
        [*task, "response_key"],
        outcome,
        _JUDGES_NOISE,
        is_middle,
    )
    single_turn = rows.drop_nulls(["answer_key", "grade"]).filter(
        pl.col("n_turns").fill_null(1) <= 1
    )
    same_answer = _odd_ones(
        single_turn, [*task, "answer_key"], _ACCEPTED.cast(pl.Float64), 0, _ACCEPTED
    )
    found = pl.concat(
        [
            same_response.with_columns(same=pl.lit("response")),
            same_answer.with_columns(same=pl.lit("answer")),
        ]
    )
    found = found.unique([*ROLLOUT_KEY, *PLACE], keep="first").sort(
        "run_id", "step", *PLACE, "rollout_id"
    )
    detail = worded(
        "got {}, where the same {} also got {}", short(outcome), "same", short("other_outcome")
    )
    return Evidence(height(rows), listing(found, detail, *_COLUMNS, "same", "other_outcome"))


def _odd_ones(
    rows: pl.LazyFrame, key: list[str], value: pl.Expr, tolerance: float, is_high: pl.Expr
) -> pl.LazyFrame:
    """Among rows with one key whose values differ, those on the wrong or the smaller side.

    `tolerance` is a share of `span`, the range of the run's outcomes.
    """

    def differ(values: pl.Expr) -> pl.Expr:
        return values.max() - values.min() > tolerance * pl.col("span").first()

    differs = differ(value)
    # One number is far cheaper to group by than its texts. The rare clash is undone below.
    rows = rows.with_columns(digest=pl.struct(key).hash())
    numbers = rows.select("digest", "span", value=value).collect()
    digests = numbers["digest"].sort()
    repeated = pl.col("digest").is_in(digests.filter(digests == digests.shift()).unique().implode())
    is_spread = differ(pl.col("value")).alias("is_spread")
    spread = numbers.filter(repeated).group_by("digest").agg(is_spread).filter("is_spread")
    rows = (
        rows.filter(pl.col("digest").is_in(spread["digest"].implode()))
        if len(spread)
        else rows.clear()
    )
    high, outcome = pl.col("is_high"), pl.col("outcome")
    should_be_high = pl.coalesce(_RIGHT, (high.mean() >= 0.5).over(key))
    other = pl.when(high).then(outcome.min().over(key)).otherwise(outcome.max().over(key))
    grade = pl.col("grade")
    # One verdict that is worth less in later steps is a new reward, and no inconsistency.
    has_two_grades = (grade.n_unique() > 1) | grade.is_null().any()
    return (
        rows.filter(differs.over(key), has_two_grades.over(key) | differs.over(*key, "step"))
        .with_columns(is_high=is_high.over(key))
        .with_columns(other_outcome=other)
        .filter(high != should_be_high)
    )


@inconsistent_reward.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    direction = (pl.col("other_outcome") - pl.col("outcome")).sign()
    words = "of the rollouts{} are graded unlike the same answer to the same task"
    wording = _misgraded(t, found, "n_rollouts", threshold, words, direction)
    if n := int((found["same"] == "response").sum()):
        wording.message += f" In {n:,} the whole response is the same."
    return wording


@check("info", "rollouts", needs=_NEEDS)
def suspect_reference(t: Tables, _: float) -> Evidence:
    """Prompts on which the rollouts keep agreeing on an answer that is not the reference, and none
    is ever right.

    If the reference is wrong, the policy is punished for solving the task, or learns nothing here.

    When the prompt invites one common mistake.

    Check these references against their prompts.
    """
    task, answer = ["run_id", "task", "reference_key"], pl.col("answer_key")
    rows = t["answers"].drop_nulls(["task", "reference_key", "answer_key"])
    tasks = rows.group_by(task).agg(n=pl.len(), solved=(_RIGHT | _ACCEPTED).any()).collect()
    unsolved = tasks.filter(~pl.col("solved"), pl.col("n") >= _LEAST_ANSWERS)
    agreeing = (
        (rows if len(unsolved) else rows.clear())
        .join(unsolved.lazy(), task, maintain_order="left")
        .filter(answer != "")
        .with_columns(agreeing=pl.len().over(*task, answer))
        .filter(pl.col("agreeing") >= _CONSENSUS * pl.col("n"))
        # A policy that gives one answer to many prompts says nothing about any of them.
        .filter(pl.col("task").n_unique().over("run_id", answer) <= 3)
    )
    detail = worded("{} of {} rollouts answer {}", "agreeing", "n", _QUOTED)
    return Evidence(int(tasks["n"].sum()), listing(agreeing, detail, *_COLUMNS, "task"))


@suspect_reference.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    prompts = counted(found["task"].n_unique(), "prompt")
    sources = found["data_source"].drop_nulls()
    where = f" of {listed(sources.unique(maintain_order=True))}" if len(sources) else ""
    return Wording(
        f"On {prompts}{where}, the rollouts agree on an answer that is not the reference."
    )


def _worst(t: Tables, found: pl.DataFrame, among: str, threshold: float) -> list[SourceRate]:
    return rates_by_source(found, t["answer_steps"].with_columns(n=among).collect(), threshold)


def _misgraded(
    t: Tables,
    found: pl.DataFrame,
    among: str,
    threshold: float,
    words: str,
    direction: int | pl.Expr,
) -> Wording:
    """`words` follows a share, and has a place for the data source. `direction` is the cure's."""
    wrong = _wrong_signs(t, found, direction)
    signs = misdirected(wrong)
    if not (sources := _worst(t, found, among, threshold)):
        return Wording(f"Under {threshold:.0%} {words.format('')}. {signs}", "info")
    worst, others = sources[0], [source.name for source in sources[1:] if source.name]
    message = f"{worst.share()} {words.format(f' in {worst.name}' if worst.name else '')}"
    message += f", and many in {listed(others)}. {signs}" if others else f". {signs}"
    onsets = [source.onset_step for source in sources if source.onset_step is not None]
    return Wording(message, onset_step=min(onsets, default=None))


def _wrong_signs(t: Tables, found: pl.DataFrame, direction: int | pl.Expr) -> int:
    """How many rollouts would be on another side of their group's mean, were these graded right."""
    key, reward = [*ROLLOUT_KEY, *PLACE], finite(pl.col("reward"))
    cures = found.lazy().select(*key, cure=direction).unique(key)
    mended = reward + (pl.col("cure") * pl.col("worth").fill_null(1.0)).fill_null(0.0)
    rows = (
        t["answers"]
        .join(cures.drop_nulls("group_id"), GROUP_KEY, "semi", nulls_equal=True)
        .join(cures, key, "left", nulls_equal=True)
    )
    now, then = (sign(value - value.mean().over(GROUP_KEY)) for value in (reward, mended))
    return int(one(rows, (now != then).sum()))
