"""One row per rollout, also from logs that spread a rollout over several rows or events."""

import polars as pl

from rlgroup_frames._engine.registry import (
    PartitionTables,
    add_null_columns,
    empty,
    partition_table,
)
from rlgroup_frames._tables.amending import (
    keep_latest_copies,
    prefix_ids_with_file,
    update_by_id,
    update_by_line,
)
from rlgroup_frames._tables.rescored import scan_kept_calls
from rlgroup_frames._transforms.frames import STEP_KEY, total
from rlgroup_frames._transforms.triplets import is_trainable, triplets
from rlgroup_frames.schema._quirks import Quirk

_ATTEMPT = ["rollout_id", "attempt_id"]
_SUMMED = ["response_chars", "response_tokens"]
_IS_CALL = pl.col("kind") == "call"


@partition_table()
def logged(t: PartitionTables) -> pl.DataFrame:
    rows, partition = t.parts.narrow(), t.parts.partition
    if partition.updates:
        updated = update_by_id if Quirk.CROSSES_STEPS in partition.quirks else update_by_line
        rows = updated(rows, t.parts.updates())
    if Quirk.NUMBERS_BY_FILE in partition.quirks:
        rows = prefix_ids_with_file(rows)
    return add_null_columns(rows, "logged")


@partition_table(["logged"])
def turns(t: PartitionTables) -> pl.DataFrame:
    rows = t.frame("logged")
    if t.parts.holds_events:
        rows = _deduplicate_events(rows)
    elif Quirk.CROSSES_STEPS in t.parts.partition.quirks:
        rows = keep_latest_copies(rows)
    if rows["turn"].count():
        rows = _link_turns(rows)
    return add_null_columns(rows, "turns")


@partition_table(["turns"])
def episodes(t: PartitionTables) -> pl.DataFrame:
    rows = t.frame("turns")
    if t.parts.holds_events:
        in_groups = t.plan.created_in_groups if t.plan else None
        in_groups = were_created_in_groups(rows) if in_groups is None else in_groups
        rows = _add_draws(_merge_events(rows), in_groups=in_groups)
    else:
        rows = rows.with_columns(response_row="row", prompt_row="row", about_row="row")
        rows = _merge_turns(rows) if rows["episode"].count() else rows
    return _add_positions(add_null_columns(rows, "episodes"), t.parts.rejects())


@partition_table(["turns", "episodes"])
def calls(t: PartitionTables) -> pl.DataFrame:
    rows, rollouts = t.frame("turns"), t.frame("episodes")
    if Quirk.RESCORED in t.parts.partition.quirks:
        kept = (calls.drop("response").collect() for calls in scan_kept_calls(t))
        return pl.concat([empty("calls"), *kept], how="diagonal")
    if not rows["kept"].count():
        return empty("calls")
    if not t.parts.holds_events:
        last = pl.col("row").get(pl.col("turn").arg_max()).over("episode")
        return rows.drop_nulls("episode").with_columns(
            prompt_key=pl.lit(None, pl.String), read=True, last_row=last
        )
    read = rollouts.select(*_ATTEMPT, last_row="response_row", read=True)
    return (
        rows.filter(_IS_CALL)
        .drop("split", "step")
        .join(read, _ATTEMPT, "left", maintain_order="left")
        .join(rollouts["rollout_id", "split", "step"], "rollout_id", "left", maintain_order="left")
        .with_columns(pl.col("read").fill_null(False))
    )


def _link_turns(rows: pl.DataFrame) -> pl.DataFrame:
    """Where a rollout has a row per turn, link those rows and treat each as a model call."""
    turn, key = pl.col("turn"), [*STEP_KEY, "logged_group_id", "task_id", "rollout_id"]
    # A row logged twice stays two rollouts, for `duplicate-rollouts` to find.
    copy = pl.when(turn.is_not_null()).then(pl.int_range(pl.len()).over(*key, "turn"))
    shares = pl.col("copy").is_not_null() & (pl.len().over(*key, "copy") > 1)
    return rows.with_columns(copy=copy).with_columns(
        episode=pl.when(shares).then(pl.col("row").min().over(*key, "copy")),
        attempt_id=pl.col("copy").cast(pl.String),
        seq=turn,
        kept=pl.when(shares).then(True),
        trainable=is_trainable(rows.lazy()),
    )


def _merge_turns(rows: pl.DataFrame) -> pl.DataFrame:
    """Merge turns into rollouts. As in verl, take the last turn's row and the first's prompt."""
    turn, rollout = pl.col("turn"), pl.coalesce("episode", "row")
    opening = ["prompt_row", "prompt_key", "prompt_tokens"]
    is_merged = pl.col("episode").is_not_null()
    return rows.with_columns(
        *(pl.col(name).get(turn.fill_null(0).arg_min()).over(rollout) for name in opening),
        *(total(pl.col(name)).over(rollout) for name in _SUMMED),
        n_turns=pl.when(is_merged).then(pl.len().over(rollout).cast(pl.Int64)).otherwise("n_turns"),
        as_stored=pl.col("as_stored") & ~is_merged,
    ).filter(turn.eq_missing(turn.max().over(rollout)))


def _deduplicate_events(stored: pl.DataFrame) -> pl.DataFrame:
    """Drop copies of events, and add `seq`, `kept` and `trainable`. Descriptions come last."""
    is_description = pl.col("kind") == "rollout"
    events = _drop_copies(stored.filter(~is_description)).with_columns(
        seq=pl.int_range(pl.len(), dtype=pl.Int64).over(_ATTEMPT)
    )
    requests = events.filter(_IS_CALL).select(*_ATTEMPT, "seq", "prompt_key", "row")
    survivors = triplets(requests).select("row").collect().to_series()
    events = events.with_columns(
        kept=pl.when(_IS_CALL).then(pl.col("row").is_in(survivors.implode())),
        trainable=is_trainable(events.lazy()),
    )
    return pl.concat([events, stored.filter(is_description)], how="diagonal")


def _drop_copies(events: pl.DataFrame) -> pl.DataFrame:
    """Keep the last whole copy of an attempt that was saved twice, as by a hook and a pull."""
    archived, copy = pl.col("archived"), pl.col("copy")
    if events["archived"].any():
        place = pl.struct("source_file", "source_line")
        events = events.with_columns(copy=pl.when(archived).then(place.rle_id()))
        events = events.filter(copy.eq_missing(copy.max().over(_ATTEMPT)))
    if events["source_file"].n_unique() == 1:
        return events
    same = [*_ATTEMPT, "timestamp", "kind", "prompt_key", "response_key", "reward"]
    file = pl.col("source_file")
    return events.filter(
        archived | pl.col("timestamp").is_null() | (file == file.first().over(same))
    )


def _merge_events(rows: pl.DataFrame) -> pl.DataFrame:
    kind = pl.col("kind")
    described, events = rows.filter(kind == "rollout"), rows.filter(kind != "rollout")
    about = described.unique("rollout_id", keep="last", maintain_order=True).select(
        *("rollout_id", "attempt_id", "split", "step", "logged_group_id", "task_id", "status"),
        *("data_source", "reference_key", "reference_is_json", "input_key", "timestamp"),
        about_row="row",
    )
    # The trainer reads one attempt: the one that the rollout names, or else the newest.
    attempts = events.unique(_ATTEMPT, keep="first", maintain_order=True)
    newest = attempts.group_by("rollout_id").agg(newest=pl.col("attempt_id").last())
    used, row = pl.col("kept") & pl.col("trainable"), pl.col("row")
    per_attempt = (
        events.filter(_IS_CALL)
        .group_by(_ATTEMPT)
        .agg(
            pl.col("prompt_key", "prompt_tokens", "double_start").first(),
            pl.col("finish_reason").drop_nulls().last(),
            pl.col("policy_version").min(),
            *(total(pl.col(name)) for name in _SUMMED),
            prompt_row=row.first(),
            response_row=pl.coalesce(row.filter(used).last(), row.last()),
            response_key=pl.col("response_key").filter(used).last(),
            n_turns=used.sum().cast(pl.Int64),
        )
    )
    rewards = events.filter(kind == "reward").group_by(_ATTEMPT).agg(pl.col("reward").last())
    # A rollout gets the file and line of its first event, if it has events.
    return (
        rows.select("run_id", "rollout_id", "source_file", "source_line")
        .unique("rollout_id", keep="first", maintain_order=True)
        .join(about, "rollout_id", "left", maintain_order="left")
        .join(newest, "rollout_id", "left", maintain_order="left")
        .with_columns(attempt_id=pl.coalesce("attempt_id", "newest"))
        .join(per_attempt, _ATTEMPT, "left", maintain_order="left")
        .join(rewards, _ATTEMPT, "left", maintain_order="left")
        .with_columns(pl.col("n_turns").fill_null(0), as_stored=False)
    )


def were_created_in_groups(events: pl.DataFrame) -> bool:
    """Whether the rollouts' creation order is known, and keeps equal inputs together."""
    about = events.filter(pl.col("kind") == "rollout").unique("rollout_id", keep="last")
    if about.is_empty():
        return False
    rollouts = events.select("rollout_id").unique(maintain_order=True)
    described = about.select("rollout_id", "split", "step", "timestamp", "input_key")
    ordered = _sort_by_creation(
        rollouts.join(described, "rollout_id", "left", maintain_order="left")
    )
    known = ordered.drop_nulls("input_key")
    together = known.select((pl.len().over("draw") > 1).mean()).item() or 0
    return together >= 0.5 and not known["timestamp"].null_count()


def _sort_by_creation(rollouts: pl.DataFrame) -> pl.DataFrame:
    ordered = rollouts.with_row_index().sort("split", "step", "timestamp", "index")
    return ordered.with_columns(draw=pl.struct("split", "step", "input_key").rle_id())


def _add_draws(rollouts: pl.DataFrame, *, in_groups: bool) -> pl.DataFrame:
    """Add `draw`, which stands in for the group id that the trainer does not log.

    The trainer creates a group's rollouts together, so consecutive rollouts with the same input are
    one group. If the creation order is unknown, or does not keep inputs together, the input alone
    decides.
    """
    given = pl.col("input_key")
    ordered = _sort_by_creation(rollouts)
    if not in_groups or rollouts.drop_nulls("input_key")["timestamp"].null_count():
        ordered = ordered.with_columns(draw=given.rank("dense"))
    number = pl.col("draw").rank("dense").over("split", "step", "task_id").cast(pl.String)
    draw = pl.when(given.is_not_null()).then(pl.col("task_id") + "#" + number.str.zfill(3))
    return ordered.with_columns(draw=draw).sort("index").drop("index")


def _add_positions(rollouts: pl.DataFrame, rejects: pl.DataFrame) -> pl.DataFrame:
    """Add `step_number` and `position`. A damaged record counts too, so later blocks line up."""
    rows = rollouts.with_row_index().with_columns(step_number=pl.col("index").min().over(STEP_KEY))
    position = pl.int_range(pl.len(), dtype=pl.Int64).over("step_number")
    lost = rejects.filter("damaged").select("source_file", "source_line", lost=1)
    if lost.is_empty():
        return rows.with_columns(position=position)
    lost = lost.sort("source_line").with_columns(pl.col("lost").cum_sum().over("source_file"))
    rows = (
        rows.sort("source_line")
        .join_asof(lost, on="source_line", by="source_file", check_sortedness=False)
        .sort("index")
    )
    before = pl.col("lost").fill_null(0)
    alone = pl.col("step_number").n_unique().over("source_file") == 1
    # In a file of many steps, a lost line ahead of a step's first row may be another step's.
    earlier = pl.when(alone).then(0).otherwise(before.min().over("source_file", "step_number"))
    return rows.with_columns(position=position + before - earlier)
