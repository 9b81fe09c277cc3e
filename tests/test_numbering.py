"""Groups are found whatever the order of the rows, and the transforms stay lazy."""

import math
import random

import oracle
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import rlgroup_frames as rf

TRANSFORMS = [rf.group_stats, rf.advantages]


def rollouts(order):
    """Group ids come back in each run and step, and one is null."""
    chance = random.Random(0)
    rows = [
        {"run_id": run, "split": "train", "step": step, "group_id": group, "reward": reward}
        for run in ["b", None]
        for step in [3, None, 1]
        for group, size in [("z", 8), (None, 2), ("alone", 1), ("a", 8)]
        for reward in chance.choices([0.0, 0.1, 0.75, 1.0] * 5 + [None, math.nan], k=size)
    ]
    if order == "split":
        rows = rows[::2] + rows[1::2]
    if order == "shuffled":
        chance.shuffle(rows)
    return rows


@pytest.mark.parametrize("polars_engine", ["in-memory", "streaming"])
@pytest.mark.parametrize("order", ["together", "split", "shuffled"])
def test_any_order_of_rows_equals_the_oracle(order, polars_engine, monkeypatch):
    monkeypatch.setattr("rlgroup_frames._transforms.numbering._BLOCK_ROWS", 5)
    rows = rollouts(order)
    frame = pl.concat([pl.DataFrame(rows[:50]), pl.DataFrame(rows[50:])], rechunk=False)
    groups = rf.group_stats(frame).collect(engine=polars_engine).to_dicts()
    for group, wanted in zip(groups, oracle.group_stats(rows), strict=True):
        assert {key: group[key] for key in wanted} == pytest.approx(wanted)

    siblings, expected = oracle.bucket(rows, oracle.group_key), []
    for index, row in enumerate(rows):
        group = oracle.describe(siblings[oracle.group_key(index, row)])
        is_whole = group["n_scored"] == group["n_rollouts"]
        expected.append(row["reward"] - group["reward_mean"] if is_whole else None)
    result = rf.advantages(frame, "nemo/dr-grpo").collect(engine=polars_engine)
    assert result["advantage"].to_list() == pytest.approx(expected)


@pytest.mark.parametrize("ids", [[[2], [2], [1]], [{"n": 2}, {"n": 2}, {"n": 1}]])
def test_nested_group_ids_are_sorted(ids):
    frame = pl.DataFrame({"step": [0, 0, 0, 1, 1, 1], "group_id": ids * 2, "reward": 1.0})
    assert rf.group_stats(frame).collect()["n_rollouts"].to_list() == [1, 2, 1, 2]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_nothing_is_read_until_the_result_is_collected(transform):
    frame, reads = pl.DataFrame(rollouts("together")), []
    result = transform(frame.lazy().map_batches(lambda rows: reads.append(1) or rows))
    schema = result.collect_schema()
    assert not reads
    assert result.collect().schema == schema
    assert reads


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "narrow",
    [
        lambda rows: rows.filter(pl.col("step") == 1),
        lambda rows: rows.filter(pl.col("^reward(_max)?$") > 0.5),
        lambda rows: rows.head(3),
        lambda rows: rows.select(pl.last()),
        lambda rows: rows.select(pl.len()),
    ],
)
def test_narrowing_the_plan_equals_narrowing_the_result(transform, narrow):
    result = transform(pl.LazyFrame(rollouts("split")))
    assert_frame_equal(narrow(result).collect(), narrow(result.collect()))
