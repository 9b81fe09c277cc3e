"""Finds a better grouping for a log, by trying its group ids, tasks, prompts and row positions."""

import json

import polars as pl

from rlgroup_frames._checks.queries import count_rows
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._transforms.frames import STEP_KEY
from rlgroup_frames._words import format_column_flags

# A correct group has only one value in each of these columns.
_WITNESSES = ["task_id", "reference_key", "data_source", "prompt_key"]
_MOST_STEPS = 8
# Above this share of distinct prompts, each rollout is taken to reword its task.
REWORDED = 0.75


def find_better_grouping(
    t: Tables, suspects: pl.DataFrame, *, one_text: bool = False
) -> str | None:
    """Find a `--group-by` value that gives equal groups of one task each, in the suspects' steps.

    With `one_text`, each group must also have a single prompt, even if prompts seem reworded.
    """
    steps = suspects.filter(pl.col("run_id") == pl.col("run_id").first())
    steps = steps.select(STEP_KEY).unique(maintain_order=True).head(_MOST_STEPS)
    rows = (
        t["rollouts"]
        .filter(pl.col("step").is_in(steps["step"].implode(), nulls_equal=True))
        .select(*STEP_KEY, "group_id", "logged_group_id", *_WITNESSES)
        .join(steps.lazy(), STEP_KEY, "semi", nulls_equal=True, maintain_order="left")
        .with_columns(position=pl.int_range(pl.len()).over(STEP_KEY))
        .collect()
    )
    length = rows.group_by(STEP_KEY, maintain_order=True).len()["len"][0]
    size = int(rows.group_by(*STEP_KEY, "group_id").len()["len"].mode().min())  # type: ignore[arg-type]
    keys = {"task": pl.col("task_id"), "prompt": pl.col("prompt_key")}
    keys["group_id"] = pl.col("logged_group_id")
    # Try the current size first, then the largest: half of a correct group would also look correct.
    sizes = [n for n in (size, *range(min(length // 2, 128), 1, -1)) if 1 < n < length]
    for n in (n for n in sizes if length % n == 0):
        keys[f"position:{n}"] = pl.col("position") // n
        keys[f"cycle:{length // n}"] = pl.col("position") % (length // n)
    # Prompts that are reworded for each rollout say nothing about the groups.
    reworded = not one_text and rows["prompt_key"].n_unique() > REWORDED * len(rows)
    witnesses = [
        name
        for name in _WITNESSES
        if not (reworded and name == "prompt_key")
        if rows.select((pl.col(name).n_unique() > 1).over(STEP_KEY).any()).item()
    ]
    for rule, key in keys.items():
        if (witnesses or ":" not in rule) and _is_better(rows.with_columns(key=key), witnesses):
            return rule
    return None


def advise_regrouping(t: Tables, found: pl.DataFrame) -> str | None:
    """Suggest the evidence's `better_grouping`, or a field that may be the step."""
    run, rule = found.select("run_id", "better_grouping").row(0)
    suggested = json.loads(t["runs"].filter(run_id=run).collect()["suggested"].item())
    if field := suggested.get("step"):
        return (
            f"If {field} is the step, {format_column_flags({'step': field})} separates the groups."
        )
    scope = f"Audit {run} alone: there " if count_rows(t["runs"]) > 1 else ""
    return f"{scope}--group-by {rule} gives equal-sized groups of one task each." if rule else None


def _is_better(rows: pl.DataFrame, witnesses: list[str]) -> bool:
    """Whether grouping by `key` is a change that gives equal-sized groups of one task each."""
    if rows["key"].null_count():
        return False
    groups = rows.group_by(*STEP_KEY, "key").agg(
        pl.len(), pl.col("group_id", *witnesses).drop_nulls().n_unique()
    )
    size = groups["len"].mode().min()
    present = rows.select(pl.struct(*STEP_KEY, "group_id").n_unique()).item()
    unchanged = len(groups) == present and (groups["group_id"] == 1).all()
    even = size != 1 and (groups["len"] == size).sum() >= 0.9 * len(groups)
    several = len(groups) > rows.select(pl.struct(STEP_KEY).n_unique()).item()
    pure = all((groups[name] <= 1).all() for name in witnesses)
    return bool(even and several and pure and not unchanged)
