"""Decide which rollouts form a group."""

import math
from collections import Counter

import polars as pl

from rlgroup_frames._engine.parts import Parts
from rlgroup_frames._engine.registry import PartitionTables, partition_table
from rlgroup_frames._formats.guessing.fields import COLUMNS, list_aliases, match_names
from rlgroup_frames._formats.nested import lookup, parse_object
from rlgroup_frames._formats.values import to_id
from rlgroup_frames._tables.components import apply_weights, decode_components
from rlgroup_frames._tables.scales import fits_threshold
from rlgroup_frames._transforms.frames import finite, succeeds
from rlgroup_frames.schema import TABLES, TEXT_COLUMNS
from rlgroup_frames.schema._quirks import Quirk

_NAMED = {"prompt": "prompt_key", "task": "task_id", "group_id": "logged_group_id"}
# Trainers' field names that are parsed into a column, and so are not found in `extra`.
_TAKEN = dict.fromkeys(["id", "uid", "_ng_task_index", "example_id", "group.id"], "group_id")
_TAKEN |= dict.fromkeys(["label", "answer"], "reference")


@partition_table(["episodes"])
def grouped(t: PartitionTables) -> pl.DataFrame:
    plan = t.plan
    rows = assign_groups(t.frame("episodes"), t.parts, plan.group_by)
    rows = apply_weights(rows, plan.weights, skip_missing=plan.skips_missing_components)
    outcome = decode_components(rows, [plan.outcome])[plan.outcome] if plan.outcome else None
    success = pl.coalesce("outcome", finite(pl.col("reward")))
    return rows.with_columns(outcome=pl.lit(outcome, pl.Float64)).with_columns(
        success=success,
        solved=pl.when(fits_threshold(plan.unfit_sources)).then(
            succeeds(success, plan.success_threshold)
        ),
    )


def assign_groups(rows: pl.DataFrame, parts: Parts, rule: str) -> pl.DataFrame:
    """Set `group_id` by a `--group-by` rule, and add `grouped_by` and `group_number`."""
    kind, _, size = rule.partition(":")
    label = pl.lit(rule)
    if kind == "position":
        key = (pl.col("position") // int(size)).cast(pl.String)
        if Quirk.GROUPS_BY_POSITION in parts.partition.quirks:
            # If a batch is incomplete, positions are off, and the parser has set group ids.
            key = pl.coalesce("logged_group_id", key)
    elif kind == "cycle":
        key = (pl.col("position") % int(size)).cast(pl.String)
    elif rule == "auto":
        key, label = _choose_key(rows)
        if Quirk.RESCORED in parts.partition.quirks:
            label = pl.coalesce(_read_original_grouping(rows, parts), label)
    elif rule in _NAMED or rule in TABLES["rollouts"].columns.keys() - set(TEXT_COLUMNS):
        key = pl.col(_NAMED.get(rule, rule)).cast(pl.String)
    else:
        key = pl.lit(_read_field(rows, parts.text("extra", rows["about_row"]), rule))
    if rows["logged_split"].count():
        # `test` and `holdout` are both held out, and may number their tasks alike.
        subset = pl.col("logged_split")
        is_one_of_several = subset.is_not_null() & (subset.n_unique().over("step_number") > 1)
        key = pl.when(is_one_of_several).then(subset + "/" + key).otherwise(key)
    index = pl.col("index")
    rows = rows.with_columns(key=key, grouped_by=label).with_row_index()
    return rows.with_columns(
        group_id="key",
        as_stored=pl.col("as_stored") & pl.col("key").eq_missing(pl.col("group_id")),
        group_number=pl.when(pl.col("key").is_null())
        .then(index)
        .otherwise(index.min().over("step_number", "key")),
    ).drop("key", "index")


def _choose_key(rows: pl.DataFrame) -> tuple[pl.Expr, pl.Expr]:
    """The group key and its label: per step, the first of these columns that has any value."""
    keys = {
        "logged id": "logged_group_id",
        "input": "draw",
        "task": "task_id",
        "prompt": "prompt_key",
    }
    key, label_of = pl.lit(None, pl.String), pl.lit("nothing")
    for label, name in reversed(keys.items()):
        if not (known := rows[name].count()):
            continue
        in_step = pl.col(name).count().over("step_number") > 0
        present = pl.lit(True) if known == len(rows) else in_step
        key = pl.when(present).then(name).otherwise(key)
        label_of = pl.when(present).then(pl.lit(label)).otherwise(label_of)
    return key, label_of


def _read_original_grouping(rows: pl.DataFrame, parts: Parts) -> pl.Expr:
    """How each step was grouped originally, before `rescore` stored the groups as ids."""
    firsts = rows.unique("step_number")
    rules = parts.text("extra", firsts["about_row"]).str.json_path_match("$.rescored.grouped_by")
    return pl.col("step_number").replace_strict(firsts["step_number"], rules)


def _read_field(rows: pl.DataFrame, extra: pl.Series, name: str) -> pl.Series:
    """A logged field's values: from `extra`, `components` or the column that it was parsed to."""
    for documents in (extra, rows["components"]):
        found = [to_id(lookup(parse_object(text), name)) if text else None for text in documents]
        if any(found):
            return pl.Series(found, dtype=pl.String)
    column = _TAKEN.get(name) or next(
        (c for c in COLUMNS if match_names([name], list_aliases(c))), ""
    )
    digests = {"reference": "reference_key", "response": "response_key"}
    column = _NAMED.get(column) or digests.get(column, column)
    return rows[column].cast(pl.String) if column in rows.columns else extra.clear(len(rows))


def infer_block_size(rows: pl.DataFrame) -> int | None:
    """Infer TRL's `num_generations`.

    It is the number of consecutive rows with one prompt, or else the smallest block size at which
    the advantages sum to 0.
    """
    rows = rows.filter(pl.col("logged_group_id").is_null())
    if rows.is_empty():
        return None
    run = pl.struct("step_number", "prompt_key").rle_id()
    starts = rows.group_by("step_number", run.alias("run")).agg(pl.col("position").min())
    edges = starts.group_by("step_number").agg("position").sort("step_number")["position"].to_list()
    votes = Counter(math.gcd(*positions) for positions in edges if len(positions) > 1)
    size = min(votes, key=lambda n: (-votes[n], n), default=0)
    lengths = rows.group_by("step_number").agg(pl.col("position").max() + 1)["position"]
    whole = int(lengths.mode().min())  # type: ignore[arg-type]
    if size > 1:
        return math.gcd(size, whole) if math.gcd(size, whole) > 1 else size
    logged = pl.col("logged_advantage")
    for size in (n for n in range(2, min(whole, 1024) + 1) if whole % n == 0):
        blocks = rows.group_by("step_number", pl.col("position") // size).agg(
            net=logged.sum().abs(), gross=logged.abs().sum()
        )
        active = blocks.filter(pl.col("gross") > 0.01)
        if len(active) and (active["net"] < 1e-3 * active["gross"]).sum() >= 0.9 * len(active):
            return size
    return None
