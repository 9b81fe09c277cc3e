"""Checks on whether the grader is right."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.course import find_affected_sources, format_low_rate
from rlgroup_frames._checks.queries import (
    ROLLOUT_KEY,
    aggregate,
    count_rows,
    describe,
    describe_wrong_signs,
    list_evidence,
    name_source,
    short,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._secrets import mask_column
from rlgroup_frames._tables.answers import LACKS_THE_FORM
from rlgroup_frames._transforms.answer_rules import FORMS
from rlgroup_frames._transforms.frames import GROUP_KEY, PLACE, SOURCE_KEY, finite, sign
from rlgroup_frames._words import list_some, pluralize

_NEEDS = {"coverage": ["reference_key"], "answer_steps": ["form"], "answers": []}
_RIGHT = pl.col("matches_reference")
_ACCEPTED = pl.col("grade") == "accepted"
_REJECTED = pl.col("grade") == "rejected"
_QUOTED = '"' + mask_column(pl.col("answer")).str.head(40) + '"'
_GOT = (
    pl.when(pl.col("outcome") != pl.col("reward"))
    .then(describe("{} as its outcome and {} as its reward", short("outcome"), short("reward")))
    .otherwise(short(pl.coalesce("outcome", "reward")))
)
_COLUMNS = ["data_source", "answer", "outcome"]
# `suspect-reference` needs this many answers to a prompt, of which this share agree.
_LEAST_ANSWERS, _CONSENSUS = 6, 0.8
# Two grades of one response may differ by this share of the outcome's range, since judges are
# noisy.
_JUDGES_NOISE = 0.25
# Rewarded responses without a final answer are mentioned from this share of all rewarded ones.
_NOTABLE_SHARE = 0.2
# Right answers that are rejected for their format warn only from this number and this share.
_FEWEST_REJECTED, _COSTLY_SHARE = 10, 0.15


def _count_graded(t: Tables, column: str) -> int:
    """Sum a column of `answer_steps`. Skips the check if the outcome is not right-or-wrong."""
    if not aggregate(t["answer_steps"], pl.col("n_graded").sum()):
        raise Skipped(
            "no right-or-wrong outcome",
            "Log it as a reward component, such as `acc`, or name one with --metric.",
        )
    return int(aggregate(t["answer_steps"], pl.col(column).sum()))


@check(
    "warning",
    "rollouts",
    needs=_NEEDS,
    threshold=(0.03, "it warns from this share of a data source's right answers"),
)
def right_answer_rejected(t: Tables, threshold: float) -> Evidence:
    """An answer equals the reference, but the grader scores it no higher than a wrong answer. Right
    answers that only lack the required format, such as a box, are info. They become a warning if
    they are most of the right answers, or most of what the grader rejects in the last third of the
    run.

    The policy is trained away from right answers, and toward whatever the grader does accept.

    This is fine if the grader is meant to judge the reasoning or the format too. Responses that
    were cut off are not counted.

    Run the grader on these responses to see why it rejects them. Test a fix with `rlgroup rescore`.
    """
    total = _count_graded(t, "n_right")
    rejected = t["answers"].filter(_REJECTED, _RIGHT | pl.col("right_in_another_form"))
    rows = rejected.with_columns(lacks_form=_RIGHT.is_null()).collect()
    sources = find_affected_sources(rows.filter(_RIGHT), _load_examined(t, "n_right"), threshold)
    misgraded_runs = [source.run_id for source in sources]
    rows = rows.filter(_RIGHT | ~pl.col("run_id").is_in(misgraded_runs))
    detail = pl.when(_RIGHT).then(describe("{} is right, and got {}", _QUOTED, _GOT))
    either = detail.otherwise(pl.lit("right, but not in the format that the grader requires"))
    return Evidence(
        total + int(rows["lacks_form"].sum()), list_evidence(rows, either, *_COLUMNS, "lacks_form")
    )


@right_answer_rejected.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    rejected = found.filter(~pl.col("lacks_form"))
    misformatted = _describe_misformatted(t)
    if rejected.is_empty() and (severe := _describe_cost_of_format(t)):
        action = (
            "Read a few, and let the grader accept their format. If the format matters, reward it "
            "separately from the answer. Test the new grader with `rlgroup rescore`."
        )
        return Wording(f"{severe} In all, {misformatted}", action=action)
    if rejected.is_empty():
        action = "If the format does not matter to you, let the grader accept other formats."
        return Wording(misformatted, "info", action)
    wording = _word_misgraded(
        t, rejected, "n_right", threshold, "of the right answers{} are graded as wrong", 1
    )
    wording.message += f" In addition, {misformatted}" if misformatted else ""
    return wording


def _describe_misformatted(t: Tables) -> str:
    """A sentence that counts the right answers that were rejected for their format, if any were."""
    answers = t["answers"].filter(_REJECTED, "right_in_another_form")
    rows = answers.select("form", LACKS_THE_FORM.alias("lacks_it")).collect()
    if rows.is_empty():
        return ""
    sentence = f"{pluralize(len(rows), 'right answer')} got no credit because of the format"
    if (
        rows["lacks_it"].all()
        and rows["form"].n_unique() == 1
        and (form := FORMS.get(rows["form"][0]))
    ):
        return f"{sentence}: the grader expects the answer {form.words}."
    return f"{sentence}."


def _describe_cost_of_format(t: Tables) -> str:
    """A sentence about a data source in which the format costs many right answers, if any."""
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
        .filter(pl.col("n") >= _FEWEST_REJECTED)
        .sort("n", *SOURCE_KEY, descending=True)
    )
    for row in sources.collect().iter_rows(named=True):
        where = name_source(row["data_source"])
        if row["of_right"] > 0.5:
            return f"The grader rejects {row['of_right']:.0%} of the right answers{where}."
        is_common = row["n_late"] >= _FEWEST_REJECTED and row["of_late_right"] >= _COSTLY_SHARE
        if is_common and row["of_rejected"] > 0.5:
            share = row["of_rejected"]
            return f"Of the answers{where} that the grader rejects, {share:.0%} are right."
    return ""


@check(
    "warning",
    "rollouts",
    needs=_NEEDS,
    threshold=(0.05, "it warns from this share of a data source's rewarded answers"),
)
def wrong_answer_rewarded(t: Tables, _: float) -> Evidence:
    """The grader gives full credit to an answer that is certainly not the reference: a different
    number or choice, an empty answer, or a list of candidates.

    The policy learns to get the reward without solving the task.

    The grader may be right if the task has several right answers, or if the reference is wrong.

    Look for what these responses have in common, and fix the grader. Test the fix with `rlgroup
    rescore`.
    """
    total, rows = _count_graded(t, "n_accepted"), t["answers"].filter(_ACCEPTED, ~_RIGHT)
    what = (
        pl.when(mismatch="empty").then(pl.lit("the answer is empty"))
        .when(mismatch="several candidates").then(_QUOTED + " lists several candidates")
        .otherwise(_QUOTED + " is wrong")
    )  # fmt: skip
    return Evidence(
        total,
        list_evidence(rows, describe("{}, and got {}", what, _GOT), *_COLUMNS, "mismatch"),
    )


@wrong_answer_rewarded.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    wording = _word_misgraded(
        t, found, "n_accepted", threshold, "of the rewarded answers{} are wrong", -1
    )
    for kind, words in (("empty", "are empty"), ("several candidates", "list several candidates")):
        if n := int((found["mismatch"] == kind).sum()):
            wording.message += f" Of the wrong answers, {n:,} {words}."
    accepted = t["answers"].filter(_ACCEPTED, pl.col("form").is_not_null())
    unanswered = pl.col("answer").is_null() & ~pl.col("right_in_another_form")
    n, share = accepted.select(a=unanswered.sum(), b=unanswered.mean()).collect().row(0)
    if wording.severity is None and share >= _NOTABLE_SHARE:
        wording.message += f" Another {n:,} rewarded responses give no final answer at all."
        wording.action = (
            "Check whether the grader accepts the reference anywhere in the text. Make it judge "
            "only the final answer, and test that with `rlgroup rescore`."
        )
    return wording


@check(
    "warning",
    "rollouts",
    needs={"answers": ["outcome"], "answer_steps": []},
    threshold=(0.02, "it warns from this share of a data source's rollouts"),
)
def inconsistent_reward(t: Tables, _: float) -> Evidence:
    """The same answer to the same task, or even the very same response, is graded differently. The
    evidence lists the rollouts whose grade disagrees with the reference. Without a reference, it
    lists those with the rarer grade.

    Part of the advantage is then noise, or rewards something other than the answer.

    This is expected if the grader also judges the reasoning or the format, if the environment keeps
    state, or if you changed the reward.

    Grade one of these responses twice. Look for timeouts and swallowed errors in the grader.
    """
    outcome, rows = pl.col("outcome"), t["answers"].drop_nulls(["outcome", "task"])
    # One prompt text may stand for many problems, as with images. So without a reference, compare
    # only within a group.
    alone = pl.col("reference_key").is_null() | pl.col("grade").is_null()
    task = ["run_id", "task", "reference_key", "only_step", "only_group"]
    rows = rows.with_columns(
        only_step=pl.when(alone).then("step"), only_group=pl.when(alone).then("group_id")
    )
    # A window expression would hold every row in memory.
    span = (finite(outcome).max() - finite(outcome).min()).fill_null(0.0)
    spans = rows.group_by("run_id").agg(span=span).collect()
    rows = rows.join(spans.lazy(), "run_id", "left", maintain_order="left")
    is_middle = outcome > (outcome.min() + outcome.max()) / 2
    same_response = _find_odd_grades(
        rows.drop_nulls("response_key"),
        [*task, "response_key"],
        outcome,
        _JUDGES_NOISE,
        is_middle,
    )
    single_turn = rows.drop_nulls(["answer_key", "grade"]).filter(
        pl.col("n_turns").fill_null(1) <= 1
    )
    same_answer = _find_odd_grades(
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
    detail = describe(
        "got {}, where the same {} also got {}", short(outcome), "same", short("other_outcome")
    )
    return Evidence(
        count_rows(rows), list_evidence(found, detail, *_COLUMNS, "same", "other_outcome")
    )


def _find_odd_grades(
    rows: pl.LazyFrame, key: list[str], value: pl.Expr, tolerance: float, is_high: pl.Expr
) -> pl.LazyFrame:
    """Among rows that share a key but differ in value, find the misgraded or the rarer ones.

    `tolerance` is a share of the column `span`, which is the range of the run's outcomes.
    """

    def differ(values: pl.Expr) -> pl.Expr:
        return values.max() - values.min() > tolerance * pl.col("span").first()

    differs = differ(value)
    # Grouping by a hash is much faster than by texts. The final filter undoes any collision.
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
    # If the same grade is worth a different amount in later steps, the reward was changed. That is
    # not an inconsistency.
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
    words = "of the rollouts{} got a different grade than the same answer to the same task"
    wording = _word_misgraded(t, found, "n_rollouts", threshold, words, direction)
    if n := int((found["same"] == "response").sum()):
        wording.message += f" In {pluralize(n, 'case')} the whole response is the same."
    return wording


@check("info", "rollouts", needs=_NEEDS)
def suspect_reference(t: Tables, _: float) -> Evidence:
    """On some prompts, nearly all rollouts agree on an answer that is not the reference, and no
    rollout is ever right.

    If the reference is wrong, the policy is penalized for solving the task, or learns nothing from
    it.

    The reference may be right if the prompt invites one common mistake.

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
    detail = describe("{} of {} rollouts answer {}", "agreeing", "n", _QUOTED)
    return Evidence(int(tasks["n"].sum()), list_evidence(agreeing, detail, *_COLUMNS, "task"))


@suspect_reference.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    prompts = pluralize(found["task"].n_unique(), "prompt")
    sources = found["data_source"].drop_nulls()
    where = f" of {list_some(sources.unique(maintain_order=True))}" if len(sources) else ""
    return Wording(
        f"On {prompts}{where}, the rollouts agree on an answer that is not the reference."
    )


def _load_examined(t: Tables, among: str) -> pl.DataFrame:
    """`answer_steps`, with the count that a rate is taken of as `n`."""
    return t["answer_steps"].with_columns(n=among).collect()


def _word_misgraded(
    t: Tables,
    found: pl.DataFrame,
    among: str,
    threshold: float,
    words: str,
    direction: int | pl.Expr,
) -> Wording:
    """Word a finding about wrong grades.

    `words` follows a percentage, and its `{}` stands for the data source. `among` is the column of
    `answer_steps` that the percentage is taken of. `direction` is +1 where the right grade would be
    higher, and -1 where it would be lower.
    """
    signs = describe_wrong_signs(_count_wrong_signs(t, found, direction))
    examined = _load_examined(t, among)
    if not (sources := find_affected_sources(found, examined, threshold)):
        rate = format_low_rate(found, examined, threshold)
        return Wording(f"{rate} {words.format('')}. {signs}", "info")
    worst, others = sources[0], [source.name for source in sources[1:] if source.name]
    message = f"{worst.format_rate()} {words.format(name_source(worst.name))}"
    message += f", and many in {list_some(others)}. {signs}" if others else f". {signs}"
    onsets = [source.onset_step for source in sources if source.onset_step is not None]
    return Wording(message, onset_step=min(onsets, default=None))


def _count_wrong_signs(t: Tables, found: pl.DataFrame, direction: int | pl.Expr) -> int:
    """Count the rollouts whose advantage would change sign if these were graded correctly."""
    key, reward = [*ROLLOUT_KEY, *PLACE], finite(pl.col("reward"))
    corrections = found.lazy().select(*key, correction=direction).unique(key)
    corrected = reward + (pl.col("correction") * pl.col("worth").fill_null(1.0)).fill_null(0.0)
    rows = (
        t["answers"]
        .join(corrections.drop_nulls("group_id"), GROUP_KEY, "semi", nulls_equal=True)
        .join(corrections, key, "left", nulls_equal=True)
    )
    now, then = (sign(value - value.mean().over(GROUP_KEY)) for value in (reward, corrected))
    return int(aggregate(rows, (now != then).sum()))
