"""Checks on whether the log itself is complete."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import (
    ROLLOUT_KEY,
    aggregate,
    count_rows,
    describe,
    list_evidence,
    select_in_groups,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._io.records import TORN
from rlgroup_frames._tables.runs import has_quirk
from rlgroup_frames._transforms.frames import GROUP_KEY, IS_TRAINING, PLACE, STEP_KEY, STEP_TYPES
from rlgroup_frames._words import pluralize
from rlgroup_frames.schema._quirks import Quirk

_PLACED = STEP_TYPES | {"source_file": pl.String, "source_line": pl.Int64}


@check("error", "lines", needs={"rejects": [], "log_files": []})
def unreadable_lines(t: Tables, _: float) -> Evidence:
    """Some lines or files could not be read.

    The audit leaves these rollouts out, so their groups look smaller than they were.

    An incomplete last line is normal while the trainer is still writing. By itself it is only a
    warning, which `--only-new` never counts as new, and the next audit reads it.

    Look at these lines in the `rejects` table, and keep other output out of the log.
    """
    files, rejected = t["log_files"].collect(), count_rows(t["rejects"])
    if files["in_memory"].all() and not rejected:
        raise Skipped("no lines, because it is a table in memory", "Audit the files instead.")
    skipped = sum(sum(json.loads(text).values()) for text in files["skipped"])
    total = int(files["records"].sum()) + skipped + rejected
    return Evidence(total, list_evidence(t["rejects"], pl.col("reason"), "reason", "text"))


@unreadable_lines.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    if (found["reason"] == TORN).all():
        message = "The log's last line is incomplete. Everything before it was read."
        return Wording(message, "warning", "Audit again later.")
    files = pluralize(found["source_file"].n_unique(), "file")
    return Wording(
        f"{pluralize(len(found), 'line')} in {files} could not be read. All other lines were read."
    )


@check(
    "warning", "rollouts", needs={"group_figures": ["n_repeats"], "grouped": []}, per_partition=True
)
def duplicate_rollouts(t: Tables, _: float) -> Evidence:
    """A rollout appears twice in its group, with the same id, response and reward.

    The copies, which often come from padding a batch, pull the baseline toward their own reward.

    If only the logger wrote the row twice, training is unharmed, but the audit counts it twice.
    Equal responses with different ids are real samples, and are not reported.

    Pad batches with masked rows, and check whether any log files overlap.
    """
    total = aggregate(t["group_figures"].drop_nulls("n_repeats"), pl.col("n_rollouts").sum())
    same = [*ROLLOUT_KEY, "turn", "response_key", "reward"]
    copies = (
        select_in_groups(t, pl.col("n_repeats") > 0)
        .with_columns(first_line=pl.col("source_line").first().over(same))
        .filter(~pl.struct(same).is_first_distinct())
    )
    detail = describe("rollout {} was first logged on line {}", "rollout_id", "first_line")
    return Evidence(total, list_evidence(copies, detail, "first_line"))


@duplicate_rollouts.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    groups = pluralize(found.select(GROUP_KEY).n_unique(), "group")
    return Wording(
        f"The log repeats {pluralize(len(found), 'rollout')}, which skews the baseline of {groups}."
    )


@check("warning", "steps", needs={"group_facts": [], "repeated_steps": []})
def missing_steps(t: Tables, _: float) -> Evidence:
    """Some steps are missing from the log. A regular logging interval does not count as a gap.

    The audit cannot see what was trained on in those steps. A gap can also be the sign of a crash
    or a resume.

    This is expected if you deleted those logs, or if filtering left a step without a batch.

    Look for the missing logs, and at what the job did at the first gap.
    """
    logged = pl.concat([t["group_facts"].select(*_PLACED), t["repeated_steps"]], how="diagonal")
    starts = logged.drop_nulls("step").unique(STEP_KEY, keep="first").sort(STEP_KEY).collect()
    total, gaps = 0, []
    # A log with one rollout per step at scattered steps is a hand-picked sample, and has no gaps.
    sizes = t["group_facts"].group_by(STEP_KEY).agg(pl.sum("n_rollouts"))
    usual = sizes.group_by(STEP_KEY[:2]).agg(pl.median("n_rollouts")).filter(n_rollouts=1)
    thin = usual.select(STEP_KEY[:2]).collect().rows()
    overwritten = starts.filter(~IS_TRAINING, has_quirk(t, Quirk.EVALUATION_OVERWRITES))
    for (run, split), frame in starts.group_by(STEP_KEY[:2], maintain_order=True):
        places = {step: place for step, *place in frame.select("step", *PLACE).iter_rows()}
        # Some trainers overwrite a step's training log with its evaluation. That step is not
        # missing.
        evaluated = overwritten.filter(pl.col("run_id") == run, split == "train")
        others = {step: place for step, *place in evaluated.select("step", *PLACE).iter_rows()}
        interval = _find_interval([step for step in places if step not in others])
        is_thin = (run, split) in thin
        if interval and not (
            is_thin and len(list(_find_gaps(list(places), interval))) > len(places) / 4
        ):
            total += len(places)
            places = dict(sorted((others | places).items()))
            for before, after in _find_gaps(list(places), interval):
                missing = (after - before) // interval - 1
                gaps.append((run, split, before + interval, *places[after], before, after, missing))
                total += missing
    if not total:
        raise Skipped("no regular series of steps", "The check needs three evenly spaced steps.")
    schema = _PLACED | dict.fromkeys(["before", "after", "missing"], pl.Int64)
    detail = describe("step {} follows step {}", "after", "before")
    return Evidence(
        total, list_evidence(pl.DataFrame(gaps, schema, orient="row"), detail, "missing")
    )


@missing_steps.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    missing = int(found["missing"].sum())
    message = f"The log lacks {pluralize(missing, 'step')}, in {pluralize(len(found), 'gap')}."
    return Wording(message, count=missing)


def _find_interval(steps: list[int]) -> int | None:
    """The usual number of steps between logs, or None if there is no usual one."""
    if len(steps) > 2 and steps[-1] - steps[-2] < math.gcd(*steps[:-1]):
        steps = steps[:-1]  # trainers also log their last step, wherever it falls
    strides = Counter(b - a for a, b in pairwise(steps))
    usual = min(strides, key=lambda stride: (-strides[stride], stride), default=0)
    return usual if len(steps) > 2 and 2 * strides[usual] >= len(steps) - 1 else None


def _find_gaps(steps: list[int], interval: int) -> Iterator[tuple[int, int]]:
    strides = [b - a for a, b in pairwise(steps)]
    for n, stride in enumerate(strides):
        # Three equal strides in a row are a new interval.
        regular = any(strides[m : m + 3] == [stride] * 3 for m in range(max(0, n - 2), n + 1))
        if stride >= 2 * interval and not regular:
            yield steps[n], steps[n + 1]
