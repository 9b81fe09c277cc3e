"""Polars, DuckDB and the plain-Python oracle agree: values, types and order."""

import math

import duckdb
import oracle
import polars as pl
import pytest
from engines import in_duckdb, in_polars
from hypothesis import given, settings
from hypothesis import strategies as st
from logs import first_is_quick
from polars.testing import assert_frame_equal

import rlgroup_frames as rf
from rlgroup_frames._transforms.presets import ESTIMATORS, RULES

ROLLOUT = {
    "run_id": (pl.String, [None, "a"]),
    "split": (pl.String, ["train", "train", None]),
    "step": (pl.Int64, [None, 2]),
    "group_id": (pl.String, [None, "g", "g", "h", "É"]),
    "task_id": (pl.String, [None, "t"]),
    "prompt_key": (pl.String, [None, "p", "q"]),
    "response_tokens": (pl.Int64, [None, 0, 3, 8]),
    "reward": (pl.Float64, [0.0, 0.0, 1.0, 1.0, 0.35, 0.35, -2.5, None, math.nan, math.inf]),
}
TOKENS = [None, "[]", "[1]", "[ 1 ]", "[1.0]", "[true]", '["1"]', "[[1]]", "[1,null]", '"[1]"']
TOKENS += ["[1,2]", "[1, 2]", "[12]", "[-0]", "[0]", "[01]", "[1 2]", "{", f"[{2**70}]"]
REQUEST = {
    "rollout_id": (pl.String, ["r", "s"]),
    "attempt_id": (pl.String, ["0", "0", "1"]),
    "prompt_token_ids": (pl.String, TOKENS),
}


def frames(columns):
    """A byte picks each value. One draw for a whole frame is far quicker than one for each cell."""

    def build(picks):
        return pl.DataFrame(
            [
                pl.Series(
                    name, [values[pick % len(values)] for pick in picks[i :: len(columns)]], kind
                )
                for i, (name, (kind, values)) in enumerate(columns.items())
            ]
        )

    sizes = st.sampled_from([n * len(columns) for n in (0, 5, 40, 60)])
    return sizes.flatmap(lambda n: st.binary(min_size=n, max_size=n)).map(build)


def in_both(name, frame, *args, **options):
    """The result of a transform, on which Polars and DuckDB must agree."""
    result = in_polars(name, frame, *args, **options)
    assert_frame_equal(result, in_duckdb(name, frame, *args, **options), abs_tol=1e-9)
    return result


@pytest.mark.parametrize("name", first_is_quick(["group_stats", "step_stats", "pass_at_k"]))
@given(frame=frames(ROLLOUT))
def test_statistics_equal_the_oracle(name, frame):
    expected = getattr(oracle, name)(frame.to_dicts())
    for row, wanted in zip(in_both(name, frame).to_dicts(), expected, strict=True):
        assert {key: row[key] for key in wanted} == pytest.approx(wanted, abs=1e-9)


@given(frame=frames(REQUEST), random=st.randoms(use_true_random=False))
def test_triplets_equal_the_oracle(frame, random):
    order = random.sample(range(frame.height), frame.height)
    frame = frame.with_columns(seq=pl.Series(order, dtype=pl.Int64))
    assert in_both("triplets", frame).drop("trainable").to_dicts() == oracle.triplets(
        frame.to_dicts()
    )


@pytest.mark.parametrize("examples", [20, pytest.param(120, marks=pytest.mark.long)])
def test_advantages_agree_in_both_engines_and_keep_the_rows(examples):
    @settings(max_examples=examples)
    @given(frame=frames(ROLLOUT), estimator=st.sampled_from(list(ESTIMATORS)), clean=st.booleans())
    def check(frame, estimator, clean):
        frame = frame.filter(pl.col("reward").is_finite()) if clean else frame
        assert_frame_equal(in_both("advantages", frame, estimator).drop("advantage"), frame)

    check()


@pytest.mark.long
@given(frame=frames(ROLLOUT), rule=st.sampled_from(list(RULES)))
def test_filters_agree_in_both_engines_and_keep_the_rows(frame, rule):
    groups = rf.group_stats(frame).collect()
    assert_frame_equal(in_both("filter_groups", groups, rule).select(groups.columns), groups)


@pytest.mark.long
@given(frame=frames(ROLLOUT))
def test_prompt_stats_count_every_identified_rollout(frame):
    known = sum(bool(row["task_id"] or row["prompt_key"]) for row in frame.to_dicts())
    assert in_both("prompt_stats", frame)["n_rollouts"].sum() == known


MESSAGE = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["system", "user", "assistant"]),
        "token_ids": st.lists(st.integers(0, 9), max_size=3),
    }
)


@pytest.mark.long
@given(st.lists(st.tuples(st.none() | st.lists(MESSAGE), st.none() | st.integers(0, 8))))
def test_initial_prompts_equal_the_oracle(rows):
    message = pl.Struct({"role": pl.String, "token_ids": pl.List(pl.Int32)})
    frame = pl.DataFrame(
        rows, {"messages": pl.List(message), "prompt_length": pl.Int64}, orient="row"
    )
    expected = []
    for messages, length in rows:
        tokens = None if messages is None or length is None else []
        for item in messages or []:
            if tokens is not None and len(tokens) < length:
                tokens += item["token_ids"]
        expected.append(tokens)
    assert in_both("initial_prompts", frame)["prompt_token_ids"].to_list() == expected
    in_both("initial_prompts", frame.drop("prompt_length"), boundary="role")


@pytest.mark.parametrize(
    ("ids", "kept"),
    [
        ([[], None, [7], [7]], [0, 1, 3]),
        ([[1, None], [1, None], [1], [1]], [0, 1, 3]),
        ([[1.0], [1.0]], [0, 1]),
        ([[True], [True]], [0, 1]),
        ([["1"], ["1"]], [0, 1]),
        ([[[1]], [[1]]], [0, 1]),
        ([None, None], [0, 1]),
        ([5, 5], [0, 1]),
    ],
)
def test_only_integer_lists_are_keys(engine, ids, kept):
    calls = {"rollout_id": "r", "attempt_id": "0", "seq": range(len(ids)), "prompt_token_ids": ids}
    assert engine("triplets", pl.DataFrame(calls))["seq"].to_list() == kept


def test_failed_and_empty_calls_are_not_trainable(engine):
    calls = pl.DataFrame(
        {"rollout_id": "r", "attempt_id": "0", "seq": range(5), "prompt_key": list("abcde")}
        | {"response_token_ids": [[1], [], None, [1], [1]], "http_status": [200] * 4 + [500]}
        | {"status": [None, "ok", "ok", "error", "ok"]}
    )
    assert engine("triplets", calls)["trainable"].to_list() == [True] + [False] * 4


def test_leave_one_out_deviation_survives_an_outlier(engine):
    rewards = [0.35, 0.35 + 1e-9, 0.35 + 3e-9, 0.35, 1000.0]
    result = engine("advantages", pl.DataFrame({"group_id": 0, "reward": rewards}), "nemo/grpo")
    assert result["advantage"].to_list() == pytest.approx(oracle.leave_one_out(rewards), 1e-7)


def test_filters_take_each_runs_own_range(engine):
    means = {"judge": [0.0, 5.0, 10.0], "signed": [-1.0, 0.0, 1.0]}
    rows = [(run, n, r) for run, own in means.items() for n, r in enumerate(own) for _ in "12"]
    frame = pl.DataFrame(rows, ["run_id", "group_id", "reward"], orient="row")
    groups = engine("group_stats", frame)
    assert engine("filter_groups", groups, "openrlhf")["kept"].to_list() == [False, True, False] * 2
    pooled = engine("filter_groups", groups.drop("run_id"), "openrlhf")
    assert pooled["kept"].to_list() == [True, True, False, False, True, True]


def test_a_constant_group_is_kept_only_by_the_disputed_rule(engine):
    frame = pl.DataFrame({"group_id": "g", "reward": [0.35] * 7})
    groups = engine("group_stats", frame, reward_range=(0, 1))
    assert groups.select("signal", "reward_std").row(0) == ("constant", 0.0)
    verdict = ["kept", "reason", "critic_gap"]
    assert engine("filter_groups", groups).select(verdict).row(0) == (False, "flat", None)
    disputed = engine("filter_groups", groups, "keep-interior")
    assert disputed.select(verdict).row(0) == (True, "constant_interior", 0.35)
    assert engine("advantages", frame)["advantage"].to_list() == [0.0] * 7


@pytest.mark.parametrize(
    "columns", [{"acc": [False, False]}, {"components": ['{"acc": 0.0}', '{"acc": 0}']}]
)
def test_filtering_on_a_component(engine, columns):
    frame = pl.DataFrame({"group_id": "g", "reward": [0.0, -0.5]} | columns)
    groups = engine("group_stats", frame, metric="acc")
    assert engine("filter_groups", groups).select("kept", "reason").row(0) == (False, "flat")


def test_prompt_trends(engine):
    solved = {"up": [0, 4, 8], "down": [8, 8, 1], "no": [0] * 3, "yes": [8] * 3, "so": [4, 3, 5]}
    rows = [
        {"step": step, "group_id": task, "task_id": task, "reward": float(i < wins)}
        for task, history in solved.items()
        for step, wins in enumerate(history)
        for i in range(8)
    ]
    result = engine("prompt_stats", pl.DataFrame(rows[::-1]))
    assert result.select("task_id", "trend", "pass_rates", "n_mixed").rows() == [
        ("down", "regressing", [1.0, 1.0, 0.125], 1),
        ("no", "never_solved", [0.0, 0.0, 0.0], 0),
        ("so", "steady", [0.5, 0.375, 0.625], 3),
        ("up", "learning", [0.0, 0.5, 1.0], 1),
        ("yes", "always_solved", [1.0, 1.0, 1.0], 0),
    ]


def test_pass_at_k_by_source_with_the_textbook_wilson_interval(engine):
    frame = pl.DataFrame(
        {"group_id": range(11), "data_source": ["a"] * 10 + ["b"], "reward": [0.6] * 8 + [0.4] * 3}
    )
    result = engine("pass_at_k", frame, success_threshold=0.5, by_source=True)
    assert result["pass_at_k"].to_list() == pytest.approx([0.8, 0.0])
    bounds = result.select("pass_at_k_low", "pass_at_k_high").row(0)
    assert bounds == pytest.approx((0.4902, 0.9433), abs=1e-4)


def test_mistakes_are_named(engine):
    frame = pl.DataFrame({"group_id": [1], "reward": [1.0]})
    errors = (rf.RlgroupError, duckdb.Error)
    with pytest.raises(errors, match="Unknown estimator"):
        engine("advantages", frame, "verl/grp")
    with pytest.raises(errors, match="lacks reward"):
        engine("group_stats", frame.drop("reward"))


def test_arrow_and_pandas_frames_are_accepted():
    frame = pl.DataFrame({"group_id": [1, 1], "reward": [1, 0]})
    for given_frame in (frame.lazy(), frame.to_arrow(), frame.to_pandas()):
        assert rf.group_stats(given_frame).collect()["reward_mean"].to_list() == [0.5]
