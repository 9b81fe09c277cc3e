"""Each rollout's final answer, what the grader made of it, and the sum of both by step."""

import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, empty, partition_table
from rlgroup_frames._formats.values import key
from rlgroup_frames._tables.grading import answer_in
from rlgroup_frames._tables.writing import is_in_words, written
from rlgroup_frames._transforms.answers import compared
from rlgroup_frames._transforms.frames import STEP_KEY, TOLERANCE, count
from rlgroup_frames.schema._plan import Grading

_LONGEST_ANSWER = 300
# A right answer in none of the marked forms is looked for this near to the response's end.
_ENDING_CHARS = 200
# Whether a rollout has a reference, and a form to compare its answer in.
IS_JUDGED = pl.col("form").is_not_null() & pl.col("reference_key").is_not_null()


def with_answers(rows: pl.DataFrame, gradings: dict[str, Grading]) -> pl.DataFrame:
    """Add the answer columns of `readings`. The rows have `words`, `reference` and `extra`."""
    rows = rows.with_columns(form=_of_source(gradings, "form", pl.String))
    form, words = pl.col("form"), pl.col("words")
    names = rows["form"].drop_nulls().unique().to_list()
    if not names:
        return rows
    # Each form sees only the text of its own sources.
    found = [
        rows.select("extra", "components", words=pl.when(form == name).then(words))
        .select(pl.when(words.is_not_null()).then(answer_in(name)))
        .to_series()
        for name in names
    ]
    verdicts = _verdicts(pl.select(pl.coalesce(found)).to_series(), rows["reference"])
    unmarked = pl.when(pl.lit(verdicts["answer"]).is_null() & form.is_not_null())
    endings = rows.select(words=unmarked.then(words.str.tail(_ENDING_CHARS)))
    elsewhere = [
        _verdicts(endings.select(answer_in(name)).to_series(), rows["reference"])[
            "matches_reference"
        ]
        for name in (("auto", "last_number") if endings["words"].count() else ())
    ]
    others = pl.any_horizontal(
        pl.lit(False), *(pl.lit(right).fill_null(False) for right in elsewhere)
    )
    rows = rows.hstack(verdicts).with_columns(right_in_another_form=others)
    for aspect in sorted({aspect for grading in gradings.values() for aspect in grading.minds}):
        rows = _told_apart(rows, aspect, gradings)
    return rows


def _told_apart(rows: pl.DataFrame, aspect: str, gradings: dict[str, Grading]) -> pl.DataFrame:
    """Where the grader minds this aspect of the writing, answers that differ in it are unequal."""
    minding = {source: aspect in grading.minds for source, grading in gradings.items()}
    key, right = pl.col("answer_key"), pl.col("matches_reference")
    minds = pl.col("data_source").replace_strict(minding, default=minding.get("", False))
    counts = minds & is_in_words(key)
    ours, theirs = (written(pl.col(name), aspect) for name in ("answer", "reference"))
    differs = (counts & right & (ours != theirs)).fill_null(False)
    return rows.with_columns(
        answer_key=pl.when(counts).then(key + "|" + ours).otherwise(key),
        matches_reference=pl.when(~differs).then(right),
        right_in_another_form=pl.col("right_in_another_form") | differs,
    )


def _verdicts(answers: pl.Series, references: pl.Series) -> pl.DataFrame:
    """Siblings give few distinct answers, so each pair is compared once."""
    pairs = pl.DataFrame({"answer": answers.str.head(_LONGEST_ANSWER), "reference": references})
    judged = compared(pairs.drop_nulls("answer").unique().lazy())
    columns = [
        pl.col("answer", "matches_reference", "mismatch"),
        pl.col("spelling").alias("answer_key"),
    ]
    return (
        pairs.lazy()
        .join(judged, pairs.columns, "left", nulls_equal=True, maintain_order="left")
        .select(columns)
        .collect()
        # Answers that were cut short may differ further on.
        .with_columns(
            pl.when(answers.str.len_chars() <= _LONGEST_ANSWER).then(pl.exclude("answer"))
        )
    )


def _of_source(gradings: dict[str, Grading], field: str, dtype: type[pl.DataType]) -> pl.Expr:
    values = {source: getattr(grading, field) for source, grading in gradings.items()}
    default = pl.lit(values.get(""), dtype)
    return pl.col("data_source").replace_strict(values, default=default, return_dtype=dtype)


# The digests of what logs write where a task has no reference answer.
NO_REFERENCE = [key(text) for text in ("", " ", "None", "null", "nan", "[]", "{}", '[""]')]


@partition_table(["readings"])
def answers(t: PartitionTables) -> pl.DataFrame:
    rows, success = t.frame("readings"), pl.col("success")
    if not t.plan.gradings:
        return empty("answers")
    accepted, rejected = (
        _of_source(t.plan.gradings, n, pl.Float64) for n in ("accepted_from", "rejected_up_to")
    )
    grade = (
        pl.when(success >= accepted - TOLERANCE).then(pl.lit("accepted"))
        .when(pl.col("clean_outcome") <= rejected + TOLERANCE).then(pl.lit("rejected"))
    )  # fmt: skip
    weight = t.plan.weights.get(t.plan.outcome or "", 1.0)
    return rows.with_columns(
        grade=grade,
        outcome="clean_outcome",
        worth=weight * (accepted - rejected.fill_null(0.0)),
        task=pl.coalesce("task_id", "prompt_key"),
    )


@partition_table(["answers"])
def answer_steps(t: PartitionTables) -> pl.LazyFrame:
    right, grade = pl.col("matches_reference"), pl.col("grade")
    return (
        t["answers"]
        .group_by(*STEP_KEY, "data_source", maintain_order=True)
        .agg(
            pl.col("form").first(),
            n_rollouts=pl.len().cast(pl.Int64),
            n_judged=count(IS_JUDGED),
            n_right=count(right),
            n_graded=count(IS_JUDGED & grade.is_not_null()),
            n_agreeing=count(IS_JUDGED & (right.fill_null(False) == (grade == "accepted"))),
            n_accepted=count(IS_JUDGED & (grade == "accepted")),
        )
    )
