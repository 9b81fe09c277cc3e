"""Rules about a whole run: its steps keep their size, and its reward is made of its components."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._leads.story import HARNESS, Story
from rlgroup_frames._measures.search.questions import Inquiry
from rlgroup_frames._measures.search.stats import commonest
from rlgroup_frames._words import listed, percent, rounded
from rlgroup_frames.schema._reward_names import reward_like

# A step's size may differ by this share without being odd.
_SLACK = 0.08
_FEWEST_ANSWERS = 20
# The evidence of a lead that is about no step in particular.
_NOWHERE = pl.DataFrame({"step": pl.Series([None], dtype=pl.Int64)})
_COSTS = re.compile("penal|cost|loss|error|viol|fail|kl|toxic|risk|harm|dist|len", re.IGNORECASE)


def _story(run_id: str | None, points: float, evidence: pl.DataFrame, **lead: object) -> Story:
    made = Lead(run_id=run_id, **lead)  # type: ignore[arg-type]
    evidence = evidence.with_columns(run_id=pl.lit(run_id, pl.String), detail=pl.lit(made.sentence))
    return Story(made, points, HARNESS, evidence=evidence)


def check_step_sizes(t: Tables, run_id: str | None) -> Iterator[Story]:
    is_validation = pl.col("split").eq_missing("validation")
    groups = t["group_facts"].filter(pl.col("run_id").eq_missing(run_id)).drop_nulls("step")
    tasks = pl.coalesce("task_id", "prompt_key").filter(is_validation).drop_nulls().unique()
    steps = (
        groups.group_by("split", "step")
        .agg(groups=pl.len().cast(pl.Int64), rollouts=pl.col("n_rollouts").sum(), tasks=tasks)
        .sort("step", "split")
        .collect()
    )
    if len(held_out := steps.filter(is_validation)) >= 3:
        yield from _check_validation(held_out, run_id)
    if len(trained := steps.filter(~is_validation)) >= 8:
        yield from _check_training(trained, run_id)
        yield from _check_validation_goes_on(held_out, trained["step"], run_id)


def _check_validation_goes_on(
    steps: pl.DataFrame, trained: pl.Series, run_id: str | None
) -> Iterator[Story]:
    # One validation before training sets no rhythm.
    at = [trained[0] - 1, *(step for step in steps["step"] if step > trained[0])]
    if len(at) > 1 and trained[-1] - at[-1] > 3 * np.diff(at).max():
        yield _story(
            run_id,
            4.5,
            steps.tail(1).select("split", "step"),
            severity="warning" if len(at) > 2 else "info",
            check="broken-rule",
            measure="validation's steps",
            sentence=f"Validation stops: the last validation is at step {at[-1]}, and training "
            f"goes on to step {trained[-1]}.",
            advice="See whether it fails silently, or its later logs were left out of the audit.",
            onset_step=at[-1],
            split="validation",
        )


def _check_validation(steps: pl.DataFrame, run_id: str | None) -> Iterator[Story]:
    sizes, tasks = steps["rollouts"].to_numpy(), [set(own) for own in steps["tasks"].to_list()]
    is_off = np.abs(sizes - sizes[0]) > _SLACK * sizes[0]
    # The last one may still be running, or be a larger final test.
    is_off[-1] &= is_off[-2]
    kept = np.array([len(own & tasks[0]) / (len(tasks[0]) or 1) for own in tasks])
    about = {"check": "broken-rule", "split": "validation"}
    if is_off.any():
        worst = int((np.abs(sizes - sizes[0]) * is_off).argmax())
        lost = len(tasks[0] - tasks[worst])
        yield _story(
            run_id,
            5.5,
            steps.filter(is_off).select("split", "step"),
            severity="warning",
            measure="validation's size",
            sentence=f"Validation has {'fewer' if sizes[worst] < sizes[0] else 'more'} rollouts "
            f"than it began with: {sizes[worst]:,} at step {steps['step'][worst]}, against "
            f"{sizes[0]:,}.",
            context=f"Of its first tasks, {lost:,} are missing there." if lost else "",
            advice="Find where rollouts are dropped or added. Until then, compare scores only over "
            "the tasks that every validation has, since hard tasks are the likeliest to be lost.",
            onset_step=steps["step"][int(is_off.argmax())],
            count=int(np.abs(sizes - sizes[0])[is_off].sum()),
            **about,
        )
    elif tasks[0] and kept.min() < 0.9:
        # A set that is drawn afresh each time is a choice. One that changes midway is not.
        yield _story(
            run_id,
            4.5 if kept[1] > 0.9 else 1.5,
            steps.filter(kept < 0.9).select("split", "step"),
            severity="warning" if kept[1] > 0.9 else "info",
            measure="validation's tasks",
            sentence=f"Validation's tasks change: only {percent(kept.min())} of the first remain.",
            advice="Keep one fixed set, so that its scores can be compared across the steps.",
            onset_step=steps["step"][int((kept < 0.9).argmax())],
            count=int(sizes[kept < 0.9].sum()),
            **about,
        )


def _check_training(steps: pl.DataFrame, run_id: str | None) -> Iterator[Story]:
    sizes = steps["groups"].to_numpy()[:-1]
    usual, n = commonest(sizes[: len(sizes) // 3 + 1])
    is_off = np.abs(sizes - usual) > _SLACK * usual
    # With dynamic sampling no size is usual, and an epoch may end on one short batch.
    if n > 0.25 * len(sizes) and is_off.sum() > 2 and (is_off[1:] & is_off[:-1]).any():
        first, now = int(is_off.argmax()), np.median(sizes[is_off])
        yield _story(
            run_id,
            4.5,
            steps.head(len(sizes)).filter(is_off).select("split", "step"),
            severity="warning" if is_off[first:].mean() > 0.8 else "info",
            check="broken-rule",
            measure="the batch's size",
            sentence=f"{is_off.sum():,} steps have {'fewer' if now < usual else 'more'}"
            f" groups than the usual {usual:,}, mostly {now:,.0f}.",
            advice="Find which groups are dropped or added, and whether that favours some tasks.",
            onset_step=steps["step"][first],
            count=int(steps["rollouts"].head(len(sizes)).filter(is_off).sum()),
        )


def check_partial_credit(inquiry: Inquiry, run_id: str | None) -> Iterator[Story]:
    """Wrong answers that get most of a right one's reward make a run look better than it is."""
    sample = inquiry.sample
    if sample.right is None:
        return
    right, wrong = (sample.reward[sample.is_scored & (sample.right == n)] for n in (1, 0))
    if min(len(right), len(wrong)) < _FEWEST_ANSWERS:
        return
    (full, _), (partial, n) = commonest(right), commonest(wrong)
    if n >= 0.8 * len(wrong) and 0 < full / 2 < partial < full:
        yield _story(
            run_id,
            2.5,
            _NOWHERE,
            severity="info",
            check="reward-follows-field",
            measure="the reward of a wrong answer",
            sentence=f"Wrong answers earn {rounded(partial)}, where right ones earn "
            f"{rounded(full)}.",
            advice="Judge the run by its right answers, since the mean reward flatters it.",
            count=int(n),
        )


def check_components(inquiry: Inquiry, run_id: str | None) -> Iterator[Story]:
    """How the reward is weighted, by least squares, since a gate may hide the exact formula."""
    sample = inquiry.sample
    formula = inquiry.rules.reward_formula
    has_scores = formula is not None and sum(term.is_component for term in formula.terms) > 1
    for field in inquiry.fields:
        if field.origin != "component" or field.values.n_unique() > 1 or field.holds != "number":
            continue
        level, is_score = field.values[0], reward_like(field.source)
        # A penalty may never apply, and `dead-reward` tells of a score that stays at 0.
        if not _COSTS.search(field.source) and (level > 0 if is_score else has_scores):
            yield _story(
                run_id,
                2.5 if level else 4,
                _NOWHERE,
                severity="warning" if not level and "format" in field.source else "info",
                check="reward-follows-field",
                measure=field.name,
                sentence=f"The component {field.name} is constant: it is always {rounded(level)}, "
                "so it teaches nothing.",
                advice="Run that scorer on one response that should pass it, and one that should "
                "fail it.",
                count=sample.n,
            )
    parts = [
        field
        for field in inquiry.fields
        if field.origin == "component" and field.holds == "number"
        if field.values.count() > 0.9 * sample.n and field.values.n_unique() > 1
    ][:8]
    rows = sample.is_scored
    if len(np.unique(sample.reward)) > 20:
        rows = rows & (sample.reward > sample.low)  # a floor is no part of the sum
    if len(parts) < 2 or rows.sum() < 50 or not sample.reward[rows].std():
        return
    values = np.nan_to_num(sample.matrix([part.value for part in parts]))[rows]
    reward, inputs = sample.reward[rows], np.column_stack([values, np.ones(rows.sum())])
    weights = np.linalg.lstsq(inputs, reward, rcond=None)[0]
    pulls = weights[:-1] * values.std(axis=0) / reward.std()
    explained = 1 - (reward - inputs @ weights).var() / reward.var()
    about = {"check": "reward-follows-field", "count": int(rows.sum())}
    for part, weight, pull, low in zip(parts, weights, pulls, values.min(axis=0), strict=False):
        is_cost = _COSTS.search(part.source) is not None
        # A cost that is logged as a positive amount is rightly subtracted.
        if pull < -0.15 and explained > 0.8 and not (is_cost and low >= 0):
            yield _story(
                run_id,
                4 + min(-pull, 1),
                _NOWHERE,
                severity="warning" if reward_like(part.source) else "info",
                measure=part.name,
                sentence=f"The higher {part.name} is, the lower the reward: it has a negative "
                f"weight of about {rounded(weight)}.",
                advice="If more of it is better, it enters the reward with the wrong sign.",
                **about,
            )
        elif explained > 0.9999 and abs(pull) < 0.01 and reward_like(part.source):
            yield _story(
                run_id,
                2.5,
                _NOWHERE,
                severity="info",
                measure=part.name,
                sentence=f"{part.name} varies, but has no weight in the reward.",
                advice="If it is meant to be trained on, check its weight.",
                **about,
            )
    scores = [part.name for part in parts if reward_like(part.source)]
    if explained < 0.3 and len(scores) > 1:
        yield _story(
            run_id,
            4.5,
            _NOWHERE,
            severity="warning",
            measure="the reward's components",
            sentence=f"The components ({listed(scores)}) explain only "
            f"{percent(max(explained, 0))} of the differences in the reward.",
            advice="Check that the reward and its components are logged for the same rollout, and "
            "what else goes into the total.",
            **about,
        )
