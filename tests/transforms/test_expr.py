"""`rf.expr` under the user's own names, and the user's frames in SQL."""

import io
import math
import random
import sys

import oracle
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_series_equal

import rlgroup_frames as rf
from rlgroup_frames._transforms.presets import ESTIMATORS

RNG = random.Random(0)
SCORES = [0.0, 1.0, 1.0, 0.35, 0.35, 0.1, None, math.nan, math.inf]
GROUPS = {n: RNG.choices(SCORES[: RNG.choice([2, 5, 9])], k=RNG.randint(1, 5)) for n in range(80)}
FRAME = pl.DataFrame(
    [(task, score) for task, scores in GROUPS.items() for score in scores],
    ["task", "score"],
    orient="row",
).sample(fraction=1, shuffle=True, seed=0)


def test_statistics_and_signal_equal_plain_python():
    found = FRAME.group_by("task").agg(rf.expr.stats("score"), rf.expr.signal("score"))
    for task, stats, signal in found.rows():
        rows = [{"reward": score} for score in GROUPS[task]]
        assert stats == pytest.approx(oracle.describe(rows))
        assert signal == oracle.signal(oracle.scores(rows), [0, 1])
    beside = FRAME.with_columns(
        rf.expr.stats("score").over("task"), rf.expr.signal("score").over("task")
    )
    assert sorted(beside.drop("score").unique("task").rows()) == sorted(found.rows())


@pytest.mark.parametrize("name", ESTIMATORS)
def test_each_preset_gives_what_the_transform_gives(name):
    """The transform is held to the trainers' own answers in `test_vectors.py`."""
    if ESTIMATORS[name].reads_batch:
        with pytest.raises(rf.RlgroupError, match="needs the whole batch"):
            rf.expr.advantage("score", name)
        return
    expected = rf.advantages(FRAME.select(group_id="task", reward="score"), name).collect()
    found = FRAME.select(rf.expr.advantage("score", name).over("task"))
    assert_series_equal(found["advantage"], expected["advantage"])


@pytest.mark.parametrize(
    ("name", "plain"), [("slime/grpo", oracle.grpo), ("nemo/grpo", oracle.leave_one_out)]
)
def test_advantages_in_agg_equal_plain_python(name, plain):
    found = FRAME.group_by("task").agg("score", rf.expr.advantage("score", name))
    for _, scores, advantages in found.rows():
        if not all(score is not None and math.isfinite(score) for score in scores):
            assert advantages == [None] * len(scores)
        else:
            assert advantages == pytest.approx(plain(scores) if len(scores) > 1 else [0])


def test_null_keys_are_one_group_unless_they_are_kept_apart():
    rows = pl.DataFrame({"task": [None, None, "a", "a"], "score": [0, 1, 0, 1]})
    advantage = rf.expr.advantage("score", "nemo/dr-grpo")
    assert rows.select(advantage.over("task")).to_series().to_list() == [-0.5, 0.5, -0.5, 0.5]
    apart = pl.when(pl.col("task").is_null()).then(pl.int_range(pl.len()))
    assert rows.select(advantage.over("task", apart)).to_series().to_list() == [0, 0, -0.5, 0.5]


def test_statistics_count_only_the_rows_that_an_expression_keeps():
    rows = pl.DataFrame({"task": "a", "score": [0.0, 1.0, 9.0], "ok": [True, True, False]})
    found = rows.group_by("task").agg(rf.expr.stats(pl.col("score").filter("ok")))["stats"][0]
    assert (found["n_rollouts"], found["n_scored"], found["reward_max"]) == (2, 2, 1)


def test_plans_hold_no_python_function(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)  # Polars needs it for such functions
    rows = pl.LazyFrame({"group_id": list("aab"), "reward": [0.0, 1.0, 1.0]})
    calls = pl.LazyFrame(
        {"rollout_id": "r", "attempt_id": 0, "seq": [0], "prompt_token_ids": "[1]"}
    )
    plans = [rf.group_stats(rows), rf.advantages(rows, "nemo/gdpo"), rf.triplets(calls)]
    for plan in [*plans, rows.select(rf.expr.advantage().over("group_id"))]:
        copy = pl.LazyFrame.deserialize(io.BytesIO(plan.serialize()))
        assert copy.collect().equals(plan.collect())


@pytest.mark.parametrize(
    ("ids", "keys"),
    [
        ([[1, 2], [], None, [1, None]], ["[1,2]", None, None, None]),
        (["[1,\n 2]", "[]", None, '"[1]"', "[1.5]", "[1,\\n2]"], ["[1,2]", *[None] * 5]),
        ([[1.0, 2.0]], [None]),
        ([None], [None]),
        (pl.Series([[1, 2]], dtype=pl.Array(pl.UInt16, 2)), ["[1,2]"]),
        (pl.Series(["[1, 2]", "x"], dtype=pl.Categorical), ["[1,2]", None]),
    ],
)
def test_only_lists_of_integers_have_a_dedup_key(ids, keys):
    assert pl.DataFrame({"ids": ids}).select(rf.expr.dedup_key("ids")).to_series().to_list() == keys


def test_sql_takes_the_users_frames_for_one_query():
    run = rf.read(pl.DataFrame({"task_id": list("aabb"), "reward": [0, 1, 1, 1]}))
    mine = pl.DataFrame({"task_id": ["b"]})
    indexed = pd.DataFrame({"task_id": ["b"], "level": [3]}).set_index("task_id")
    query = "select sum(reward) from rollouts join Mine using (task_id)"
    for frame in (mine, mine.lazy(), mine.to_arrow(), indexed):
        assert run.sql(query, Mine=frame).item() == 2
    scores = pl.DataFrame({"group_id": "g", "reward": [0.0, 1.0]})
    assert run.sql("select signal from group_stats('scores')", scores=scores).item() == "mixed"
    assert run.sql('select count(*) from "my frame"', **{"my frame": mine}).item() == 1
    with pytest.raises(rf.RlgroupError, match="Mine does not exist"):
        run.sql("from Mine")
    for name in ("groups", "findings"):
        with pytest.raises(rf.RlgroupError, match=f"already a table named {name}"):
            run.sql("select 1", **{name: mine})
    with pytest.raises(rf.RlgroupError, match="mine cannot be read as a table"):
        run.sql("from mine", mine=[1, 2])
    with pytest.raises(rf.RlgroupError, match="Column id of mine holds Python objects"):
        run.sql("from mine", mine=pl.DataFrame({"id": pl.Series([object()], dtype=pl.Object)}))
