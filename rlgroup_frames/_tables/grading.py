"""Infer from a sample each data source's answer format, and the rewards for right and wrong."""

from typing import Any

import polars as pl

from rlgroup_frames._tables.writing import find_enforced_aspects
from rlgroup_frames._transforms.answer_rules import FORMS
from rlgroup_frames._transforms.answers import compare_answers, extract_answer
from rlgroup_frames._transforms.frames import TOLERANCE
from rlgroup_frames._transforms.values import json_member
from rlgroup_frames.schema._plan import Grading

# The form of an answer that the grader logged itself, in one of the fields in PREDICTIONS.
LOGGED = "logged"
PREDICTIONS = ["pred", "prediction", "extracted_answer", "predicted_answer", "parsed_answer"]
# In order of preference.
_MARKED = [*(name for name, form in FORMS.items() if form.marked), "auto"]
_GUESSED = [name for name, form in FORMS.items() if not form.marked]
# A source with fewer sampled rollouts than this is read like the rest of its run.
_LEAST_ROLLOUTS = 20
# A reward counts as discrete if this many values cover this share of the rollouts.
_MOST_LEVELS, _LEVELS_COVER = 4, 0.9
# One form is better than another only by more than this share of rollouts.
_MARGIN = 0.02
# A guessed form is taken as the grader's if it agrees with this share of the rewards.
_CONVINCING = 0.9

Scores = dict[str, Any]


def extract_in_form(form: str) -> pl.Expr:
    """The answer in `words`. For the form `logged`, the answer that the grader logged."""
    if form != LOGGED:
        return extract_answer(pl.col("words"), form)
    holders = (pl.col("extra"), pl.col("components"))
    return pl.coalesce(json_member(holder, name) for holder in holders for name in PREDICTIONS)


def extract_in_each_form(sample: pl.DataFrame, form: str | None) -> pl.DataFrame:
    """Each sampled rollout's answer in every form, or only in `form`. The rows need their text."""
    forms = [form] if form else [*_MARKED, *_GUESSED, LOGGED]
    found = sample.drop_nulls("words").select(
        "response_row", "reference", **{n: extract_in_form(n) for n in forms}
    )
    listed = found.unpivot(
        index=["response_row", "reference"], variable_name="form", value_name="answer"
    )
    kept = ["response_row", "reference", "form", "answer", "spelling", "mismatch"]
    return compare_answers(listed.lazy()).select(*kept, right="matches_reference").collect()


def infer_gradings(
    sample: pl.DataFrame, answers: pl.DataFrame, form: str | None, threshold: float
) -> dict[str, Grading]:
    """Each data source's grading. The key "" is the default for any other source.

    `answers` comes from `extract_in_each_form`, and `form` is the user's choice, if any.
    """
    if answers.is_empty():
        return {}
    source, task = pl.col("data_source").fill_null(""), pl.coalesce("task_id", "prompt_key")
    about = sample.select("response_row", "step", "success", "prompt", source=source, task=task)
    tried = answers.join(about, "response_row", maintain_order="left")
    n_forms = answers["form"].n_unique()
    by_source = tried.partition_by("source", as_dict=True)
    pooled = _infer_grading(tried, form, threshold)
    if len(by_source) == 1:
        return {"": pooled, next(iter(by_source))[0]: pooled}
    # Only a marked or declared form becomes the default. A guess may not suit other sources.
    result = {"": pooled if form or pooled.form in _MARKED else Grading()}
    for (source,), rows in sorted(by_source.items()):
        own = _infer_grading(rows, form, threshold)
        result[source] = own if own.form or len(rows) >= _LEAST_ROLLOUTS * n_forms else result[""]
    return result


def _infer_grading(tried: pl.DataFrame, form: str | None, threshold: float) -> Grading:
    tried = tried.drop_nulls("success") if tried["success"].count() else tried
    success = pl.col("success")
    levels = _find_levels(tried["success"])
    cut = success.mean() if len(levels) != 1 else pl.lit(threshold - TOLERANCE)
    if len(levels) > 1:
        cut = pl.lit(levels[-1] - (levels[-1] - levels[0]) / 4)
    tried = tried.with_columns(rewarded=(success > cut).fill_null(False))
    if form is None:
        form = (
            _choose_by_references(tried)
            if tried["reference"].count()
            else _choose_by_consistency(tried)
        )
    if not levels:
        return Grading(form)
    own = tried.filter(form=form) if form else tried.clear()
    right, wrong = (
        own.filter(right=verdict)["success"].round(6).mode() for verdict in (True, False)
    )
    accepted = max(levels[-1], threshold)
    if len(right) and len(wrong) and right.max() > wrong.max():  # type: ignore[operator]
        accepted = right.max()  # type: ignore[assignment]
    # Just above the lowest reward there may be a little credit for the format.
    low = [level for level in levels if level <= levels[0] + (accepted - levels[0]) / 4]
    # A right answer is rejected if it gets what wrong ones usually get.
    low += [level for level in wrong.sort().head(1) if level < accepted]
    # With no wrong answer to compare with, a high reward may be full credit minus a penalty.
    is_all_high = len(right) > 0 and not len(wrong) and levels[0] > accepted / 2
    rejected = max(low) if levels[0] < accepted and not is_all_high else None
    return Grading(form, accepted, rejected, find_enforced_aspects(own))


def _find_levels(success: pl.Series) -> list[float]:
    """The values of a discrete reward, lowest first. Empty for a continuous reward."""
    counts = (
        success.drop_nulls().round(6).value_counts(name="n").sort("n", "success", descending=True)
    )
    common = counts.head(_MOST_LEVELS).filter(pl.col("n") >= 0.01 * success.count())
    return (
        sorted(common["success"])
        if int(common["n"].sum()) >= _LEVELS_COVER * success.count()
        else []
    )


def _choose_by_references(tried: pl.DataFrame) -> str | None:
    """The form whose right answers are the rewarded ones. If in doubt, prefer a marked form."""
    right, rewarded = pl.col("right").fill_null(False), pl.col("rewarded")
    usual = pl.col("usual")
    figures = (
        tried.drop_nulls("reference")
        .with_columns(usual=rewarded.mean().over("form", "step"))
        .group_by("form")
        .agg(
            found=pl.col("spelling").is_not_null().mean(),
            judged=pl.col("right").is_not_null().mean(),
            right=right.mean(),
            empty=(pl.col("mismatch") == "empty").sum() / pl.len(),
            agreement=(right == rewarded).mean(),
            # Without rewarded answers, the form that finds most right ones is the best guess.
            recall=pl.when(rewarded.any())
            .then(right.filter(rewarded).mean())
            .otherwise(right.mean()),
            # Whether right answers are rewarded more often than the others of their step.
            z=((rewarded - usual) * right).sum()
            / ((usual * (1 - usual) * right).sum() + 1e-9).sqrt(),
            constant=rewarded.n_unique() == 1,
        )
    )
    scores = figures.rows_by_key("form", named=True, unique=True)
    marked = _choose_best(_MARKED, {n: s for n, s in scores.items() if _fits_as_marked(s, n)})
    guessed = _choose_best(
        [*_GUESSED, LOGGED], {n: s for n, s in scores.items() if _fits_as_guess(s)}
    )
    if marked is None or guessed is None:
        return marked or guessed
    ours, theirs = scores[marked], scores[guessed]
    explains_more = (
        theirs["recall"] > ours["recall"] + _MARGIN and theirs["agreement"] >= _CONVINCING
    )
    rarely_marked = ours["found"] < 0.25 and theirs["recall"] > 2 * ours["recall"]
    return guessed if explains_more or rarely_marked else marked


def _fits_as_marked(score: Scores, name: str) -> bool:
    if name == "auto" and not _fits_as_guess(score):
        return False  # `auto` includes the guessed form `whole`
    all_wrong_and_rejected = score["judged"] >= 0.5 and score["agreement"] == 1
    return bool(
        score["found"] >= 0.1
        and (score["right"] >= 0.02 or score["empty"] >= 0.2 or all_wrong_and_rejected)
    )


def _fits_as_guess(score: Scores) -> bool:
    """Whether the rewards confirm a guessed form. A last number can match by chance."""
    plainly = score["right"] >= 0.2 and (score["constant"] or score["agreement"] >= _CONVINCING)
    return bool(plainly or (score["right"] > 0 and score["z"] >= 3))


def _choose_best(names: list[str], scores: dict[str, Scores]) -> str | None:
    best = None
    for name in (name for name in names if name in scores):
        if best is None or scores[name]["recall"] > scores[best]["recall"] + _MARGIN:
            best = name
    return best


def _choose_by_consistency(tried: pl.DataFrame) -> str | None:
    """Without references: a form that most responses mark, or whose answer decides the reward."""
    rewarded = pl.col("rewarded")
    found = dict(tried.group_by("form").agg(pl.col("spelling").is_not_null().mean()).iter_rows())
    if marked := next((name for name in _MARKED[:-1] if found[name] >= 0.5), None):
        return marked
    contested = tried.drop_nulls(["task", "spelling"]).filter(
        (rewarded.n_unique() > 1).over("form", "task")
    )
    repeats = (
        contested.group_by("form", "task", "spelling")
        .agg(n=pl.len() - 1, odd=pl.min_horizontal(rewarded.sum(), (~rewarded).sum()))
        .group_by("form")
        .agg(pl.col("n", "odd").sum())
        .filter(pl.col("n") >= _LEAST_ROLLOUTS, pl.col("odd") <= _MARGIN * pl.col("n"))
        .sort("n", "form")
    )
    return next((name for name in reversed(repeats["form"]) if found[name] >= 0.5), None)
