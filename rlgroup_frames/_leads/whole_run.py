"""Leads about a whole run: the size of its steps, and how its components make up the reward."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._leads.story import Story, make_run_story
from rlgroup_frames._measures.search.questions import Inquiry
from rlgroup_frames._measures.search.stats import find_most_common
from rlgroup_frames._words import format_number, format_share, list_some
from rlgroup_frames.schema._reward_names import is_reward_like

# A step's size may differ from the usual size by this share.
_SLACK = 0.08
_FEWEST_ANSWERS = 20
_COSTS = re.compile("penal|cost|loss|error|viol|fail|kl|toxic|risk|harm|dist|len", re.IGNORECASE)


def _make_story(
    run_id: str | None, points: float, steps: pl.DataFrame | None = None, /, **lead: object
) -> Story:
    return make_run_story(Lead(run_id=run_id, **lead), points, steps)  # type: ignore[arg-type]


def _list_steps(steps: pl.DataFrame, unit: str) -> pl.DataFrame:
    """These steps as evidence, each with its number of `unit`: rollouts or groups."""
    return steps.select(
        "split", "step", detail=pl.format(f"step {{}} has {{}} {unit}", "step", unit)
    )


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
    # A single validation before training does not show an interval.
    at = [trained[0] - 1, *(step for step in steps["step"] if step > trained[0])]
    if len(at) > 1 and trained[-1] - at[-1] > 3 * np.diff(at).max():
        yield _make_story(
            run_id,
            4.5,
            _list_steps(steps.tail(1), "rollouts"),
            severity="warning" if len(at) > 2 else "info",
            check="broken-rule",
            measure="validation's steps",
            sentence=f"Validation stops: the last validation is at step {at[-1]}, and training "
            f"goes on to step {trained[-1]}.",
            advice="Check whether validation fails silently, or its later logs were not audited.",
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
        yield _make_story(
            run_id,
            5.5,
            _list_steps(steps.filter(is_off), "rollouts"),
            severity="warning",
            measure="validation's size",
            sentence=f"Validation has {'fewer' if sizes[worst] < sizes[0] else 'more'} rollouts "
            f"than it began with: {sizes[worst]:,} at step {steps['step'][worst]}, against "
            f"{sizes[0]:,} at first.",
            context=f"{lost:,} of the original tasks are missing at that step." if lost else "",
            advice="Find where rollouts are dropped or added. Until then, compare scores only on "
            "the tasks that every validation has, because hard tasks are the most likely to "
            "be lost.",
            onset_step=steps["step"][int(is_off.argmax())],
            count=int(np.abs(sizes - sizes[0])[is_off].sum()),
            **about,
        )
    elif tasks[0] and kept.min() < 0.9:
        # Sampling a new set each time is a choice. A set that changes midway is a fault.
        yield _make_story(
            run_id,
            4.5 if kept[1] > 0.9 else 1.5,
            _list_steps(steps.filter(kept < 0.9), "rollouts"),
            severity="warning" if kept[1] > 0.9 else "info",
            measure="validation's tasks",
            sentence=f"The validation tasks change: only {format_share(kept.min())} of the "
            "original tasks remain.",
            advice="Use one fixed validation set, so that scores can be compared across steps.",
            onset_step=steps["step"][int((kept < 0.9).argmax())],
            count=int(sizes[kept < 0.9].sum()),
            **about,
        )


def _check_training(steps: pl.DataFrame, run_id: str | None) -> Iterator[Story]:
    sizes = steps["groups"].to_numpy()[:-1]
    usual, n = find_most_common(sizes[: len(sizes) // 3 + 1])
    is_off = np.abs(sizes - usual) > _SLACK * usual
    # With dynamic sampling no size is usual, and an epoch may end on one short batch.
    if n > 0.25 * len(sizes) and is_off.sum() > 2 and (is_off[1:] & is_off[:-1]).any():
        first, now = int(is_off.argmax()), np.median(sizes[is_off])
        yield _make_story(
            run_id,
            4.5,
            _list_steps(steps.head(len(sizes)).filter(is_off), "groups"),
            severity="warning" if is_off[first:].mean() > 0.8 else "info",
            check="broken-rule",
            measure="the batch's size",
            sentence=f"{is_off.sum():,} steps have {'fewer' if now < usual else 'more'}"
            f" groups than the usual {usual:,}, mostly {now:,.0f}.",
            advice="Find which groups are dropped or added, and whether that favors some tasks.",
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
    (full, _), (partial, n) = find_most_common(right), find_most_common(wrong)
    if n >= 0.8 * len(wrong) and 0 < full / 2 < partial < full:
        yield _make_story(
            run_id,
            2.5,
            severity="info",
            check="reward-follows-field",
            measure="the reward of a wrong answer",
            sentence=f"Wrong answers get a reward of {format_number(partial)}, and right ones get "
            f"{format_number(full)}.",
            advice="Judge the run by its share of right answers. The mean reward overstates it.",
            count=int(n),
        )


def check_components(inquiry: Inquiry, run_id: str | None) -> Iterator[Story]:
    """Find components that are constant, have the wrong sign or weight, or explain too little.

    The weights are fitted by least squares, because a gate may hide the exact formula.
    """
    sample = inquiry.sample
    formula = inquiry.rules.reward_formula
    has_scores = formula is not None and sum(term.is_component for term in formula.terms) > 1
    for field in inquiry.fields:
        if field.origin != "component" or field.values.n_unique() > 1 or field.holds != "number":
            continue
        level, is_score = field.values[0], is_reward_like(field.source)
        # A penalty may simply never apply, and `dead-reward` reports a score that stays at 0.
        if not _COSTS.search(field.source) and (level > 0 if is_score else has_scores):
            yield _make_story(
                run_id,
                2.5 if level else 4,
                severity="warning" if not level and "format" in field.source else "info",
                check="reward-follows-field",
                measure=field.name,
                sentence=f"The component {field.name} is constant: it is always "
                f"{format_number(level)}, so the policy learns nothing from it.",
                advice="Run its grader on one response that should pass it, and one that should "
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
        rows = rows & (sample.reward > sample.low)  # a clipped reward is not the sum
    if len(parts) < 2 or rows.sum() < 50 or not sample.reward[rows].std():
        return
    values = np.nan_to_num(sample.matrix([part.value for part in parts]))[rows]
    reward, inputs = sample.reward[rows], np.column_stack([values, np.ones(rows.sum())])
    weights = np.linalg.lstsq(inputs, reward, rcond=None)[0]
    pulls = weights[:-1] * values.std(axis=0) / reward.std()
    explained = 1 - (reward - inputs @ weights).var() / reward.var()
    # A pull of up to four standard errors may come from rounding in the log.
    noise = 4 * np.sqrt(max(1 - explained, 0) / rows.sum()) + 1e-9
    about = {"check": "reward-follows-field", "count": int(rows.sum())}
    for part, weight, pull, low in zip(parts, weights, pulls, values.min(axis=0), strict=False):
        is_cost = _COSTS.search(part.source) is not None
        # A cost that is logged as a positive amount is rightly subtracted.
        if pull < -0.15 and explained > 0.8 and not (is_cost and low >= 0):
            yield _make_story(
                run_id,
                4 + min(-pull, 1),
                severity="warning" if is_reward_like(part.source) else "info",
                measure=part.name,
                sentence=f"The higher {part.name} is, the lower the reward: it has a negative "
                f"weight of about {format_number(weight)}.",
                advice="If a higher value is better, the reward adds it with the wrong sign. Check "
                "its weight.",
                **about,
            )
        elif explained > 0.9999 and abs(pull) < noise and is_reward_like(part.source):
            yield _make_story(
                run_id,
                2.5,
                severity="info",
                measure=part.name,
                sentence=f"{part.name} varies, but has no weight in the reward.",
                advice="If it is meant to be trained on, check its weight.",
                **about,
            )
    scores = [part.name for part in parts if is_reward_like(part.source)]
    if explained < 0.3 and len(scores) > 1:
        yield _make_story(
            run_id,
            4.5,
            severity="warning",
            measure="the reward's components",
            sentence=f"The components ({list_some(scores)}) explain only "
            f"{format_share(max(explained, 0))} of the differences in the reward.",
            advice="Check that the reward and its components are logged for the same rollout, and "
            "what else goes into the total.",
            **about,
        )
