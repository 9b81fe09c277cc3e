"""Find each stored row's step, for logs in which a row's own line does not give it.

An event gets its step from its rollout's description. A prime-rl episode gets it from an annotation
or a later copy. One pass over a few columns finds all steps, so that such a run can be divided into
partitions like any other.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import polars as pl

from rlgroup_frames._engine import partitions
from rlgroup_frames._engine.partitions import Partition, Range, Step, StoredRun
from rlgroup_frames._engine.parts import Parts
from rlgroup_frames._settings import Settings
from rlgroup_frames._store.folder import Store
from rlgroup_frames._tables.amending import keep_latest_copies, update_by_id
from rlgroup_frames._transforms.presets import get_estimator
from rlgroup_frames.schema._quirks import Quirk

# A run below this share of a partition is read whole.
_SMALL = 1 / 4
# Events that name no step are cut into slices of whole groups, of this share of a partition.
_SLICE = 1 / 32
_PLACE, _STEP = ["order", "row"], ["split", "step"]
_HASHED = ["rollout_id", "attempt_id", "logged_group_id", "prompt_key"]


def route_rows(store: Store, run: StoredRun, settings: Settings) -> StoredRun:
    """The run, with each row listed under the step of its rollout."""
    rows, size = run.rows.total(), run.sizes.total()
    fullness = max(rows / partitions.PARTITION_ROWS, size / partitions.PARTITION_BYTES)
    if not run.crosses_steps or fullness <= _SMALL:
        return run
    updates, informative = run.updates, run.informative
    if Quirk.LOGS_EVENTS in run.quirks:
        slice_rows = max(1, int(_SLICE * rows / fullness)) if _can_slice(settings) else None
        ranges = _build_ranges(_route_events(store, run, slice_rows), run.ranges)
    else:
        places, updates = _route_episodes(store, run)
        informative = set(places.filter(pl.col("logged_advantage") != 0)[_STEP].unique().rows())
        ranges = _build_ranges([places], run.ranges)
    counts = Counter({step: sum(map(_count_rows, own)) for step, own in ranges.items()})
    sizes = Counter({step: n * size // rows for step, n in counts.items()})
    return replace(
        run,
        ranges=ranges,
        updates=updates,
        rows=counts,
        sizes=sizes,
        informative=informative,
        is_routed=True,
    )


def _can_slice(settings: Settings) -> bool:
    """Whether grouping is by first prompt, and the estimator needs nothing beyond the group."""
    rule = get_estimator(settings.estimator or "verl/grpo")
    return settings.group_by in ("auto", "prompt") and not rule.reads_batch


def _route_events(store: Store, run: StoredRun, slice_rows: int | None) -> Iterator[pl.DataFrame]:
    """The events with their steps, one part at a time. Memory holds a few numbers per rollout."""
    steps = _find_steps(store, run, slice_rows).sort("rollout_id").rechunk()
    for rows in _read_parts(store, run, run.ranges, ["rollout_id"]):
        # A join with all of `steps` would take time in proportion to the run, for each part.
        ids = rows["rollout_id"].unique()
        found = steps["rollout_id"].search_sorted(ids).unique()
        own = steps[found.filter(found < len(steps))]
        yield rows.drop(_STEP).join(own, "rollout_id", "left")


def _find_steps(store: Store, run: StoredRun, slice_rows: int | None) -> pl.DataFrame:
    """The split and step of each rollout that has a description or a slice."""
    kind, described, attempts = pl.col("kind"), [], []
    columns = ["rollout_id", "attempt_id", "kind", "prompt_key"]
    for rows in _read_parts(store, run, run.ranges, columns):
        about = rows.filter(kind == "rollout").select(*_PLACE, "rollout_id", *_STEP)
        described.append(about)
        events = rows.join(about, "rollout_id", "anti", maintain_order="left")
        attempts.append(_summarize_attempts(events))
    steps = pl.concat(described).sort(_PLACE).unique("rollout_id", keep="last").drop(_PLACE)
    is_stepless = pl.col("split").is_null() & pl.col("step").is_null()
    if not slice_rows or steps.select(is_stepless.any()).item():
        return steps
    bare = pl.concat(attempts).join(steps, "rollout_id", "anti").sort(_PLACE)
    return pl.concat([steps, _cut_into_slices(bare, slice_rows)])


def _summarize_attempts(events: pl.DataFrame) -> pl.DataFrame:
    """Each attempt's first row, number of events and first prompt, in each range of a log."""
    is_call = pl.col("kind") == "call"
    return events.group_by("order", "rollout_id", "attempt_id").agg(
        pl.col("row").min(),
        pl.col("prompt_key").filter(is_call).first(),
        has_call=is_call.any(),
        count=pl.len(),
    )


def _cut_into_slices(attempts: pl.DataFrame, slice_rows: int) -> pl.DataFrame:
    """Cut rollouts into slices, keeping equal first prompts together.

    Each slice gets a name in `split`, so that partitioning treats it as a step.
    """
    size = pl.col("count").sum()
    prompts = (
        attempts.group_by("rollout_id", "attempt_id", maintain_order=True)
        .agg(pl.col("prompt_key").filter("has_call").first(), size)
        .group_by("rollout_id", maintain_order=True)
        .agg(pl.col("prompt_key").last(), size)
    )
    group = pl.coalesce("prompt_key", "rollout_id").alias("group")
    groups = prompts.group_by(group, maintain_order=True).agg("rollout_id", size.cast(pl.Int64))
    number = (pl.col("count").cum_sum() - pl.col("count")) // slice_rows
    return groups.select(
        "rollout_id",
        split="slice " + number.cast(pl.String).str.zfill(9),
        step=pl.lit(None, pl.Int64),
    ).explode("rollout_id", empty_as_null=False)


def _route_episodes(store: Store, run: StoredRun) -> tuple[pl.DataFrame, dict[Step, list[Range]]]:
    """The rows with their steps, and the updates that each step needs."""
    columns = ["rollout_id", "logged_group_id", "masked", "logged_advantage"]
    rows = pl.concat(_read_parts(store, run, run.ranges, columns)).sort(_PLACE)
    rows = rows.with_columns(as_stored=False)
    if run.updates:
        updates = pl.concat(_read_parts(store, run, run.updates, columns)).sort(_PLACE)
        rows = update_by_id(rows, updates)
    kept, identity = keep_latest_copies(rows), ["split", "rollout_id"]
    # Send each dropped copy to the step of the kept copy. The partition drops it again.
    dropped = rows.join(kept, _PLACE, "anti").drop("step")
    homes = kept.select(*identity, "step").unique(identity, keep="last")
    places = pl.concat(
        [kept, dropped.join(homes, identity, "left", nulls_equal=True)], how="diagonal"
    )
    if not run.updates:
        return places, {}
    steps = places.select("rollout_id", *_STEP).unique()
    needed = updates.select(*_PLACE, "rollout_id").join(steps, "rollout_id")
    # In a run with updates, a rollout that no update names is masked. A partition applies that rule
    # only if it has an update, so give every step at least one.
    untouched = steps.select(_STEP).unique().join(needed, _STEP, "anti", nulls_equal=True)
    stand_in = untouched.join(updates.select(_PLACE).head(1), how="cross")
    return places, _build_ranges([pl.concat([needed, stand_in], how="diagonal")], run.updates)


def _read_parts(
    store: Store, run: StoredRun, ranges: dict[Step, list[Range]], columns: list[str]
) -> Iterator[pl.DataFrame]:
    """Some columns of each part in turn. Ids are hashed, and `row` is the row within the part."""
    files = defaultdict[str, dict[Step, list[Range]]](dict)
    for step, own in ranges.items():
        for rows in own:
            files[rows.file].setdefault(step, []).append(rows)
    ids = [pl.col(name) for name in _HASHED if name in columns]
    for steps in files.values():
        partition = Partition(run.name, run.quirks, steps, [], 0, 0, [])
        narrow = Parts(store, partition).narrow(columns)
        yield narrow.select(pl.col(_PLACE).cast(pl.UInt32), *_STEP, *columns).with_columns(
            pl.when(name.is_not_null()).then(name.hash()) for name in ids
        )


def _build_ranges(
    places: Iterable[pl.DataFrame], stored: dict[Step, list[Range]]
) -> dict[Step, list[Range]]:
    """Each step's rows, in log order. The rows of one stored range must come in one frame."""
    by_order = {rows.order: rows for own in stored.values() for rows in own}
    ranges = defaultdict[Step, list[Range]](list)
    for frame in places:
        found = frame.group_by(*_STEP, "order").agg(pl.col("row").sort()).sort("order")
        for (split, step, order), rows in zip(found.drop("row").rows(), found["row"], strict=True):
            length = rows[-1] - rows[0] + 1
            picked = b"" if length == len(rows) else rows.to_numpy().astype("<u4").tobytes()
            ranges[split, step].append(
                by_order[order]._replace(offset=rows[0], length=length, picked=picked)
            )
    for own in ranges.values():
        own.sort(key=lambda rows: rows.order)
    return ranges


def _count_rows(rows: Range) -> int:
    return len(rows.picked) // 4 or rows.length
