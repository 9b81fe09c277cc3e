"""`compare`: the difference between two runs, or two ranges of steps."""

import os
import re
from contextlib import suppress
from typing import Any

import polars as pl

from rlgroup_frames._api.run import Run, read
from rlgroup_frames._api.views import Comparison
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._io.files import exists
from rlgroup_frames._io.remote import report_unreachable
from rlgroup_frames._io.urls import get_origin, is_url, strip_credentials
from rlgroup_frames._measures.base import list_cheap_measures
from rlgroup_frames._queries import comparison
from rlgroup_frames._tables.scales import DEFAULT_THRESHOLD
from rlgroup_frames._transforms.frames import STEP_TYPES, optional, to_lazy
from rlgroup_frames._words import list_some, pluralize


def compare(
    a: Any,
    b: Any,
    *,
    metric: str | None = None,
    success_threshold: float | None = None,
    by_source: bool = False,
    config: str | os.PathLike[str] | bool | None = None,
) -> Comparison:
    """Compare two runs, or two ranges of steps, prompt by prompt.

    Each difference is B − A, averaged over the prompts that both sides used. If they share too few
    prompts, the differences are null and `warning` says why.

    Right answers and behaviors are compared only if each side is a `Run` or a path, not a table.
    Right answers appear only if at least 80% of each side's answers can be judged.

    Args:
        a: A `Run`, a table of rollouts such as `run.rollouts.filter(...)`, or a path. Append
            `@FIRST-LAST` to a path for a range of steps, and `@NAME` for one run of several.
        b: The other side, in the same forms.
        metric: The reward component that says whether a task was solved. The default is the
            outcome component if both runs have the same one, or else the total reward.
        success_threshold: The value of `metric` that counts as solved. The default is the one
            saved by a side's audit (the higher, if both saved one), or else 1.
        by_source: Also compare each data source separately.
        config: A settings file for reading logs, as in `read`.

    Returns:
        A `Comparison`, with the differences, their 95% intervals, and a row per shared prompt.

    Raises:
        RlgroupError: If a side cannot be read or is empty, or the sides share no prompt.

    >>> import rlgroup_frames as rf
    >>> before = pl.DataFrame({"group_id": "g", "task_id": "t", "reward": [0.0, 1.0]})
    >>> rf.compare(before, before.with_columns(reward=1.0)).summary["difference"][0]
    0.5
    """
    runs_by_path: dict[str, Run] = {}
    (first, run_a), (second, run_b) = (_open_side(side, runs_by_path, config) for side in (a, b))
    sides = pl.concat([_tabulate_steps("A", first), _tabulate_steps("B", second)])
    settings = [
        run._opened.catalog.frame("runs")
        .join(sides.filter(side=side), "run_id", "semi")
        .select("weights", "outcome", threshold=run._opened.catalog.settings.success_threshold)
        .rows()
        for side, run in (("A", run_a), ("B", run_b))
        if run
    ]
    runs = [row for rows in settings for row in rows]
    outcomes = {outcome for _, outcome, _ in runs} if run_a and run_b else set()
    metric = metric or (outcomes.pop() if len(outcomes) == 1 else None) or "reward"
    saved = {value for _, outcome, value in runs if (outcome or "reward") == metric}
    threshold = success_threshold
    if threshold is None:
        threshold = max(saved - {DEFAULT_THRESHOLD}, default=DEFAULT_THRESHOLD)
    note = f"On both sides, success means {metric} ≥ {threshold:g}."
    if success_threshold is None and len(saved) > 1:
        note += " They were audited with different thresholds: choose with --success-threshold."
    if len({weights for weights, _, _ in runs}) > 1:
        note += " The rewards are weighted differently."
    measured, differing = [first, second], list[str]()
    if run_a and run_b:
        differing, unverified = _match_behaviors(run_a._opened.catalog, run_b._opened.catalog)
        if unverified:
            note += f" Make sure that the same code measured {list_some(unverified)} on both sides."
        measured = [
            comparison.add_measures(rows, run._opened.catalog, differing)
            for rows, run in ((first, run_a), (second, run_b))
        ]
    summary, prompts = comparison.compare_paired(
        measured[0], measured[1], metric, threshold, by_source=by_source
    )
    warnings = [_warn_of_few_prompts(summary), _warn_of_steps(first, second, sides, metric)]
    if differing:
        warnings.append(
            f"Left out, because the two sides define them differently: {list_some(differing)}. "
            "Audit both with the same --behavior, or ask both the same question."
        )
    return Comparison(summary, prompts, sides, " ".join(filter(None, warnings)) or None, note)


def _match_behaviors(a: Catalog, b: Catalog) -> tuple[list[str], list[str]]:
    """Find the behaviors that two runs define differently, and those that they may.

    The second list has the behaviors measured by code, which a store does not keep.
    """
    named = {one.name: "named" for one in list_cheap_measures() if one.kind == "behavior"}
    first, second = (
        named
        | {name: ("pattern", pattern) for name, pattern in side.settings.patterns.items()}
        | side.settings.behaviors
        | {name: ("kept", kept.question) for name, kept in side.manifest.marks.items()}
        for side in (a, b)
    )
    shared = sorted(first.keys() & second.keys())
    differing = [name for name in shared if first[name] != second[name]]
    of_code = [name for name in shared if first[name] == second[name] == ("kept", "")]
    return differing, [n for n in of_code if a.manifest.marks[n].file != b.manifest.marks[n].file]


def _warn_of_few_prompts(summary: pl.DataFrame) -> str | None:
    """A warning for each split whose sides share too few prompts to have differences."""
    if "data_source" in summary:
        summary = summary.filter(pl.col("data_source").is_null())
    refused = summary.filter(pl.col("difference").is_null().all().over("split"))
    texts = []
    for row in refused.unique("split", keep="first", maintain_order=True).to_dicts():
        shared = pluralize(row["n_paired"], f"{row['split'] or ''} prompt".strip())
        texts.append(
            f"The sides share only {shared} (A has {row['n_prompts_a']:,}, B has "
            f"{row['n_prompts_b']:,}), too few to rank them."
        )
    advice = f"To rank them, evaluate both on the same {comparison.LEAST_SHARED} or more prompts."
    return " ".join([*texts, advice]) if texts else None


def _warn_of_steps(
    first: pl.LazyFrame, second: pl.LazyFrame, sides: pl.DataFrame, metric: str
) -> str | None:
    """A warning if the sides cover different steps, and so differ in how long they trained."""
    spans = sides.group_by("side", maintain_order=True).agg(
        pl.min("first_step"), pl.max("last_step")
    )
    if len(spans) < 2 or spans.null_count().sum_horizontal().item():
        return None
    (_, first_a, last_a), (_, first_b, last_b) = spans.rows()
    if (first_a, last_a) == (first_b, last_b):
        return None
    text = f"A covers steps {first_a} to {last_a} and B steps {first_b} to {last_b}"
    low, high = max(first_a, first_b), min(last_a, last_b)
    if low > high:
        return f"{text}, so the difference includes the training between them."
    text += ", so the difference includes more training on one side."
    shared = (rows.filter(pl.col("step").is_between(low, high)) for rows in (first, second))
    with suppress(RlgroupError, IndexError):
        a, b = shared
        summary, _ = comparison.compare_paired(a, b, metric, 1.0)
        difference = summary.filter(measure="reward")["difference"][0]
        if difference is not None:
            text += f" Over the steps that both have, the reward differs by {difference:+.3g}."
    return f"{text} Append @{low}-{high} to both to compare the same steps."


def _open_side(
    given: Any, runs_by_path: dict[str, Run], config: Any
) -> tuple[pl.LazyFrame, Run | None]:
    if isinstance(given, list | tuple):
        given = read(given, config=config)
    if isinstance(given, Run):
        return given.rollouts, given
    if not isinstance(given, str | os.PathLike):
        return to_lazy(given, "group_id", "reward"), None
    path, selectors = strip_credentials(given), []
    while _has_selector(path):
        path, _, selector = path.rpartition("@")
        selectors.append(selector)
    if path not in runs_by_path:
        runs_by_path[path] = read(path, config=config)
    run = runs_by_path[path]
    rows, steps = run.rollouts, run.steps.collect()
    for selector in selectors:
        if selector in steps["run_id"]:
            rows = rows.filter(pl.col("run_id") == selector)
        elif bounds := re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", selector):
            inside = pl.col("step").is_between(int(bounds[1]), int(bounds[2] or bounds[1]))
            if steps.filter(inside).is_empty():
                raise RlgroupError(f"{path} has no step in {selector}.")
            rows = rows.filter(inside)
        else:
            raise make_unknown_error(
                "run or step range", selector, [*steps["run_id"].unique().sort(), "FIRST-LAST"]
            )
    return rows, run


def _has_selector(path: str) -> bool:
    """Whether the path ends in `@STEPS` or `@RUN`, and the @ is not part of a file's name."""
    below_host = path.removeprefix(get_origin(path)) if is_url(path) else path
    with report_unreachable():
        return "@" in below_host and not exists(path)


def _tabulate_steps(side: str, rows: pl.LazyFrame) -> pl.DataFrame:
    step = pl.col("step")
    return (
        rows.with_columns(optional(rows, STEP_TYPES))
        .group_by("run_id")
        .agg(
            first_step=step.min(),
            last_step=step.max(),
            n_steps=step.drop_nulls().n_unique().cast(pl.Int64),
        )
        .select(pl.lit(side).alias("side"), pl.all())
        .sort("run_id")
        .collect()
    )
