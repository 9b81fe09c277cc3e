"""Each rollout's final answer and its grade, and their counts per step."""

import polars as pl

from rlgroup_frames._engine.registry import (
    PartitionTables,
    Tables,
    empty,
    partition_table,
    run_table,
)
from rlgroup_frames._formats.values import hash_text
from rlgroup_frames._tables.grading import extract_in_form
from rlgroup_frames._tables.writing import is_in_words, keep_aspect
from rlgroup_frames._transforms.answers import compare_answers
from rlgroup_frames._transforms.frames import STEP_KEY, TOLERANCE
from rlgroup_frames.schema._plan import Grading, Plan

_LONGEST_ANSWER = 300
# If a response has no answer in its source's format, this much of its end is searched for one.
_ENDING_CHARS = 200
# Whether a rollout has a reference and a known answer format.
IS_JUDGED = pl.col("form").is_not_null() & pl.col("reference_key").is_not_null()
_RIGHT, _ACCEPTED = pl.col("matches_reference"), pl.col("grade") == "accepted"
# The response has the right answer, but not in the format that the grader reads. This excludes
# answers that are in that format and only spelled differently.
LACKS_THE_FORM = pl.col("right_in_another_form") & pl.col("answer").is_null()
# The flags that `answer_steps` counts.
ANSWER_COUNTS = {
    "n_judged": IS_JUDGED,
    "n_right": _RIGHT,
    "n_graded": IS_JUDGED & pl.col("grade").is_not_null(),
    "n_agreeing": IS_JUDGED & (pl.coalesce(_RIGHT, LACKS_THE_FORM, False) == _ACCEPTED),
    "n_accepted": IS_JUDGED & _ACCEPTED,
}
# Answers that cannot be judged are not a random subset. So the share of right answers is given only
# if these shares of the source's and of the step's answers can be judged.
_KNOWN_IN_SOURCE, _KNOWN_IN_STEP = 0.8, 0.6


def add_answers(rows: pl.DataFrame, gradings: dict[str, Grading]) -> pl.DataFrame:
    """Add the answer columns of `readings`. The rows have `words` and `reference`."""
    rows = rows.with_columns(form=_look_up_by_source(gradings, "form", pl.String))
    form, words = pl.col("form"), pl.col("words")
    names = rows["form"].drop_nulls().unique().to_list()
    if not names:
        return rows
    extra = pl.col("extra") if "extra" in rows else pl.lit(None, pl.String).alias("extra")
    # Search each text only for the format of its own data source.
    found = [
        rows.select(extra, "components", words=pl.when(form == name).then(words))
        .select(pl.when(words.is_not_null()).then(extract_in_form(name)))
        .to_series()
        for name in names
    ]
    answer = pl.select(pl.coalesce(found)).to_series()
    unmarked = pl.when(pl.lit(answer).is_null() & form.is_not_null())
    endings = rows.select(words=unmarked.then(words).str.tail(_ENDING_CHARS))
    guesses = [
        endings.select(extract_in_form(name)).to_series()
        for name in (("auto", "last_number") if endings["words"].count() else ())
    ]
    # The comparison is slow to plan, so run it once for the answer and both guesses.
    tried = [answer, *guesses]
    judged = _judge_answers(pl.concat(tried), pl.concat([rows["reference"]] * len(tried)))
    verdicts, *elsewhere = judged.iter_slices(len(rows))
    others = pl.any_horizontal(
        pl.lit(False), *(pl.lit(one["matches_reference"]).fill_null(False) for one in elsewhere)
    )
    rows = rows.hstack(verdicts).with_columns(right_in_another_form=others)
    for aspect in sorted({aspect for grading in gradings.values() for aspect in grading.minds}):
        rows = _enforce_aspect(rows, aspect, gradings)
    return rows


def _enforce_aspect(rows: pl.DataFrame, aspect: str, gradings: dict[str, Grading]) -> pl.DataFrame:
    """Count answers that differ in this aspect as unequal, in sources whose grader enforces it."""
    minding = {source: aspect in grading.minds for source, grading in gradings.items()}
    key, right = pl.col("answer_key"), pl.col("matches_reference")
    minds = pl.col("data_source").replace_strict(minding, default=minding.get("", False))
    counts = minds & is_in_words(key)
    ours, theirs = (keep_aspect(pl.col(name), aspect) for name in ("answer", "reference"))
    differs = (counts & right & (ours != theirs)).fill_null(False)
    return rows.with_columns(
        answer_key=pl.when(counts).then(key + "|" + ours).otherwise(key),
        matches_reference=pl.when(~differs).then(right),
        right_in_another_form=pl.col("right_in_another_form") | differs,
    )


def _judge_answers(answers: pl.Series, references: pl.Series) -> pl.DataFrame:
    """Compare answers with references. Siblings often agree, so each pair is compared once."""
    pairs = pl.DataFrame({"answer": answers.str.head(_LONGEST_ANSWER), "reference": references})
    judged = compare_answers(pairs.drop_nulls("answer").unique().lazy())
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


def _look_up_by_source(
    gradings: dict[str, Grading], field: str, dtype: type[pl.DataType]
) -> pl.Expr:
    values = {source: getattr(grading, field) for source, grading in gradings.items()}
    default = pl.lit(values.get(""), dtype)
    return pl.col("data_source").replace_strict(values, default=default, return_dtype=dtype)


# The hashes of the placeholders that logs write for a missing reference.
NO_REFERENCE = [hash_text(text) for text in ("", " ", "None", "null", "nan", "[]", "{}", '[""]')]


@partition_table(["readings"])
def answers(t: PartitionTables) -> pl.DataFrame:
    return add_grades(t.frame("readings"), t.plan) if t.plan.gradings else empty("answers")


def add_grades(rows: pl.DataFrame, plan: Plan) -> pl.DataFrame:
    """Add `grade`, and the other columns that `answers` has beyond those of `readings`."""
    success = pl.col("success")
    accepted, rejected = (
        _look_up_by_source(plan.gradings, n, pl.Float64)
        for n in ("accepted_from", "rejected_up_to")
    )
    grade = (
        pl.when(success >= accepted - TOLERANCE).then(pl.lit("accepted"))
        .when(pl.col("clean_outcome") <= rejected + TOLERANCE).then(pl.lit("rejected"))
    )  # fmt: skip
    weight = plan.weights.get(plan.outcome or "", 1.0)
    return rows.with_columns(
        grade=grade,
        outcome="clean_outcome",
        worth=weight * (accepted - rejected.fill_null(0.0)),
        task=pl.coalesce("task_id", "prompt_key"),
    )


@run_table(["sums"])
def answer_steps(t: Tables) -> pl.LazyFrame:
    """Pivot the rows of `sums` that are about answers into columns."""
    name, known, judged = pl.col("name"), pl.col("n_known"), pl.col("n_judged")
    is_share = pl.col("metric") == "right_answers"

    def add(column: str, where: pl.Expr) -> pl.Expr:
        return pl.col(column).filter(where).sum().cast(pl.Int64)

    in_source = (known.sum() / judged.sum()).over("run_id", "split", "data_source")
    is_fair = (in_source >= _KNOWN_IN_SOURCE) & (known >= _KNOWN_IN_STEP * judged)
    return (
        t["sums"]
        .filter((pl.col("kind") == "answer") | is_share)
        .group_by(*STEP_KEY, "data_source", maintain_order=True)
        .agg(
            pl.col("form").first(),
            *(add("total", name == count).alias(count) for count in ANSWER_COUNTS),
            n_rollouts=add("n", name == "n_judged"),
            n_known=add("n", is_share),
            n_known_right=add("total", is_share),
        )
        .with_columns(pl.col("n_known", "n_known_right") * is_fair)
    )
