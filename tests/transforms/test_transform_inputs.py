"""Awkward frames give the same answer, or the same clear error, in both engines."""

import json
import math
import re
from decimal import Decimal

import duckdb
import oracle
import pandas as pd
import polars as pl
import pytest
from engines import ROOT, bare_duckdb, in_polars
from logs import first_is_quick
from polars.testing import assert_frame_equal

import rlgroup_frames as rf

NAN, INF = math.nan, math.inf
WITH_METRIC = ["group_stats", "step_stats", "pass_at_k", "prompt_stats"]
BY_STEP = [*WITH_METRIC, "advantages"]
# Two steps that reuse a group id. Apart, their means are 0.5 and 3.
TWO_STEPS = pl.DataFrame(
    {"run_id": "a", "split": "train", "step": [1, 1, 2, 2], "group_id": "g", "task_id": "t"}
    | {"reward": [0.0, 1.0, 2.0, 4.0], "response_tokens": [1, 2, 3, 4]}
)
CENTERED = [-0.5, 0.5, -1.0, 1.0]
CALLS = pl.DataFrame(
    {"run_id": "a", "rollout_id": "r", "attempt_id": "0", "seq": [2, 0, 1], "status": "ok"}
    | {"prompt_key": ["p", "p", "q"]}
)
CONVERSATIONS = pl.DataFrame(
    {"messages": [[{"role": "user", "token_ids": [n]}] * 2 for n in (7, 8)], "prompt_length": 1}
)
GROUPS = pl.DataFrame(
    {"n_rollouts": 2, "n_scored": 2, "reward_mean": [0.5, 1.0], "reward_std": [0.7, 0.0]}
    | {"reward_min": [0.0, 1.0], "reward_max": 1.0}
)
# A frame and the positional arguments for each transform.
EXAMPLES = {name: (TWO_STEPS, []) for name in WITH_METRIC} | {
    "advantages": (TWO_STEPS, ["nemo/gdpo"]),
    "shape_overlong": (TWO_STEPS, [4, 2]),
    "filter_groups": (GROUPS, []),
    "triplets": (CALLS, []),
    "initial_prompts": (CONVERSATIONS, []),
}
ADDED = {
    "advantages": ["advantage"],
    "shape_overlong": ["shaped_reward"],
    "filter_groups": ["kept", "reason", "n_kept", "critic_gap"],
    "triplets": ["trainable"],
    "initial_prompts": ["prompt_token_ids"],
}


def refuses(engine, message):
    """Expect our own error. DuckDB raises what `error()` says as invalid input."""
    kind = rf.RlgroupError if engine is in_polars else duckdb.InvalidInputException
    return pytest.raises(kind, match=re.escape(message))


def centered(engine, frame, estimator="nemo/dr-grpo", **options):
    return engine("advantages", frame, estimator, **options)["advantage"].to_list()


def one_each(engine, column, metric):
    """The score that each row is read to have."""
    frame = column.to_frame().with_row_index("group_id")
    return engine("group_stats", frame, metric=metric)["reward_mean"].to_list()


def held_as(form, scores):
    """A group with these scores as columns, as a struct or as JSON that Python wrote."""
    frame = pl.DataFrame(scores)
    if form == "struct":
        frame = frame.select(components=pl.struct(pl.all()))
    if form == "json":
        frame = pl.DataFrame({"components": [json.dumps(row) for row in frame.to_dicts()]})
    return frame.with_columns(group_id=pl.lit("g"), task_id=pl.lit("t"))


@pytest.fixture(params=first_is_quick(["json", "columns", "struct"]))
def form(request):
    return request.param


# Weights and metrics


@pytest.mark.parametrize("bad", [None, NAN, INF, -INF])
@pytest.mark.parametrize("estimator", ["verl/dr-grpo", "nemo/gdpo"])
def test_a_bad_component_voids_its_group(engine, form, estimator, bad):
    frame = held_as(form, {"acc": [1.0, 0.0, 1.0], "style": [1.0, 0.0, bad]})
    assert centered(engine, frame, estimator, weights={"acc": 1, "style": 2}) == [None] * 3


@pytest.mark.parametrize(
    ("acc", "style", "expected"),
    [
        # The totals are 5, 0 and 1.
        (1.0, None, [3.0, -2.0, -1.0]),
        (1.0, NAN, [3.0, -2.0, -1.0]),
        # The last rollout has no finite total, so it is left out and gets 0.
        (None, NAN, [2.5, -2.5, 0.0]),
        (1.0, INF, [2.5, -2.5, 0.0]),
        (INF, -INF, [2.5, -2.5, 0.0]),
    ],
)
def test_trl_skips_a_missing_component_but_not_an_infinite_one(engine, form, acc, style, expected):
    frame = held_as(form, {"acc": [1.0, 0.0, acc], "style": [2.0, 0.0, style]})
    assert centered(engine, frame, "trl/dr-grpo", weights={"acc": 1, "style": 2}) == expected


@pytest.mark.parametrize("estimator", ["verl/grpo", "trl/grpo", "trl/gdpo"])
def test_a_mistyped_weight_is_refused(engine, form, estimator):
    frame = held_as(form, {"accuracy": [1.0, 0.0], "style": [0.0, 1.0]})
    with refuses(engine, "lacks acuracy: no column or reward component has that name."):
        engine("advantages", frame, estimator, weights={"style": 1, "acuracy": 1})


@pytest.mark.parametrize("name", WITH_METRIC)
@pytest.mark.parametrize("metric", ["acuracy", "Accuracy"])
def test_a_mistyped_metric_is_refused(engine, form, name, metric):
    with refuses(engine, f"lacks {metric}: no column or reward component has that name."):
        engine(name, held_as(form, {"accuracy": [1.0, 0.0]}), metric=metric)


def test_python_suggests_the_name(form):
    with refuses(in_polars, "Did you mean 'accuracy'?"):
        rf.group_stats(held_as(form, {"accuracy": [1.0, 0.0]}), metric="acuracy")


@pytest.mark.parametrize("components", [[None], [1], ["{"], ['{"inner": {"acc": 1}}'], [[1.0]]])
def test_components_that_hold_no_such_name_are_refused(engine, components):
    with refuses(engine, "lacks acc"):
        one_each(engine, pl.Series("components", components), "acc")


@pytest.mark.parametrize("metric", ["acc", "other"])
def test_an_empty_frame_is_no_error(engine, form, metric):
    frame = held_as(form, {"acc": [1.0]}).clear()
    assert centered(engine, frame, weights={metric: 1}) == []
    assert [len(engine(name, frame, metric=metric)) for name in WITH_METRIC] == [0] * 4


def test_one_late_row_is_enough_to_have_a_component(engine):
    frame = pl.DataFrame({"group_id": "g", "components": ["{}"] * 5000 + ['{"acc": 1}']})
    assert engine("group_stats", frame, metric="acc")["n_scored"].to_list() == [1]


@pytest.mark.parametrize("value", [None, NAN])
def test_a_component_that_is_always_missing_is_unscored(engine, form, value):
    groups = engine("group_stats", held_as(form, {"acc": [value, value]}), metric="acc")
    assert groups["signal"].to_list() == ["unscored"]


def test_a_column_hides_a_component_even_where_it_is_null(engine):
    frame = pl.DataFrame({"group_id": [0, 1], "acc": [1.0, None], "components": '{"acc": 5}'})
    assert engine("group_stats", frame, metric="acc")["reward_mean"].to_list() == [1.0, None]


@pytest.mark.parametrize("weight", [None, "heavy", "nan"])
def test_a_weight_must_be_a_number(engine, weight):
    with refuses(engine, "The weight of reward must be a finite number."):
        centered(engine, TWO_STEPS, weights={"reward": weight})


def test_no_weights_mean_the_reward():
    assert centered(in_polars, TWO_STEPS, weights={}) == CENTERED
    bare_duckdb().register("given", TWO_STEPS.to_arrow())
    query = "select advantage from advantages('given', 'nemo/dr-grpo', weights := map {})"
    assert [value for (value,) in bare_duckdb().sql(query).fetchall()] == CENTERED


# Keys


@pytest.mark.parametrize("index", ["step", ["run_id", "split", "step", "group_id"]])
@pytest.mark.parametrize("drop", [True, False])
def test_a_pandas_index_keeps_steps_apart(index, drop):
    frame = TWO_STEPS.to_pandas().set_index(index, drop=drop)
    assert centered(in_polars, frame) == CENTERED
    groups = in_polars("group_stats", frame)
    assert groups.select("step", "reward_mean").rows() == [(1, 0.5), (2, 3.0)]


def test_read_keeps_the_steps_of_a_pandas_index_apart():
    groups = rf.read(TWO_STEPS.to_pandas().set_index("step")).groups.collect()
    assert groups.select("step", "reward_mean").rows() == [(1, 0.5), (2, 3.0)]


def test_an_unnamed_pandas_index_adds_no_column():
    shuffled = TWO_STEPS.to_pandas().iloc[[3, 0, 2, 1]]
    for frame in (shuffled, shuffled.set_index("step", append=True)):
        result = in_polars("advantages", frame, "nemo/dr-grpo")
        assert sorted(result.columns) == sorted([*TWO_STEPS.columns, "advantage"])
        assert result["advantage"].to_list() == [1.0, -0.5, -1.0, 0.5]


def test_a_pandas_column_of_mixed_types_is_refused():
    frame = pd.DataFrame({"group_id": "g", "components": [{"acc": 1}, {"acc": "0"}]})
    with refuses(in_polars, "Each column of a pandas frame must hold one type"):
        rf.group_stats(frame, metric="acc")


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64])
def test_nan_group_ids_are_null_keys(engine, dtype):
    ids = pl.Series([NAN, NAN, 7.0, 7.0], dtype=dtype)
    frame = TWO_STEPS.drop("step").with_columns(group_id=ids)
    groups = engine("group_stats", frame).select("group_id", "reward_mean")
    assert groups.rows() == [(None, 0.0), (None, 1.0), (7.0, 3.0)]
    assert groups["group_id"].dtype == dtype
    assert engine("step_stats", frame)["n_singleton"].to_list() == [2]
    assert engine("pass_at_k", frame)["n_groups"].to_list() == [3, 1]
    assert engine("prompt_stats", frame)["n_exposures"].to_list() == [3]
    result = engine("advantages", frame, "nemo/dr-grpo")
    assert result["advantage"].to_list() == [0.0, 0.0, -1.0, 1.0]
    assert_frame_equal(result.drop("advantage"), frame)


@pytest.mark.parametrize("column", ["rollout_id", "prompt_key"])
def test_nan_is_no_evidence_of_a_duplicate_call(engine, column):
    calls = CALLS.with_columns(pl.lit(NAN).alias(column))
    assert engine("triplets", calls)["seq"].to_list() == [0, 1, 2]


def test_a_nan_task_is_no_prompt(engine):
    frame = TWO_STEPS.with_columns(task_id=pl.Series([NAN, NAN, 5.0, 5.0]))
    assert engine("prompt_stats", frame).select("task_id", "n_rollouts").rows() == [("5.0", 2)]


# Spelling


@pytest.mark.parametrize("name", BY_STEP)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *(("step", other) for other in ["Step", "global_step", "Global_Step", "iteration"]),
        ("run_id", "Run_ID"),
        ("split", "SPLIT"),
        ("group_id", "Group_Id"),
    ],
)
def test_a_key_under_another_name_is_refused(engine, name, ours, theirs):
    with refuses(engine, f"has {theirs} but no {ours}. Rename it to {ours}"):
        engine(name, TWO_STEPS.rename({ours: theirs}))


@pytest.mark.parametrize("name", BY_STEP)
def test_a_reward_in_another_case_must_be_named(engine, name):
    frame = TWO_STEPS.rename({"reward": "Reward"})
    with refuses(engine, "lacks reward"):
        engine(name, frame)
    assert centered(engine, frame, weights={"Reward": 1}) == CENTERED


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("advantages", "response_tokens"),
        ("prompt_stats", "task_id"),
        ("shape_overlong", "reward"),
        ("filter_groups", "n_scored"),
        ("triplets", "run_id"),
        ("triplets", "status"),
        ("initial_prompts", "prompt_length"),
    ],
)
def test_any_column_that_is_read_must_be_in_lower_case(engine, name, column):
    frame, arguments = EXAMPLES[name]
    with refuses(engine, f"has {column.upper()} but no {column}."):
        engine(name, frame.rename({column: column.upper()}), *arguments)


def test_other_names_are_harmless_beside_a_step_or_where_unread(engine):
    assert centered(engine, TWO_STEPS.with_columns(global_step=9, Prompt=1)) == CENTERED
    shaped = engine("shape_overlong", TWO_STEPS.rename({"step": "Step"}), 4, 2)
    assert shaped["shaped_reward"].to_list() == [0.0, 1.0, 1.5, 3.0]


@pytest.mark.parametrize(
    ("name", "column"),
    [
        *((name, "group_id") for name in BY_STEP),
        ("triplets", "seq"),
        ("initial_prompts", "prompt_length"),
    ],
)
def test_a_missing_column_is_named(engine, name, column):
    with refuses(engine, f"lacks {column}"):
        engine(name, EXAMPLES[name][0].drop(column))


# Working names


def working_names():
    """Every word in the transforms' source, but for the columns that they are meant to read."""
    paths = [*ROOT.glob("sql/*.sql"), *ROOT.glob("rlgroup_frames/_transforms/*.py")]
    words = set(re.findall(r"\b[a-z_][a-z0-9_]*", " ".join(p.read_text("utf-8") for p in paths)))
    read = """components data_source http_status prompt prompt_key prompt_token_ids response_chars
        response_token_ids response_tokens"""
    return sorted((words | {"_part_0", "^a.*$", "two\nlines"}) - set(read.split()))


@pytest.mark.long
@pytest.mark.parametrize("name", EXAMPLES)
def test_user_columns_stay_untouched_and_change_nothing(engine, name):
    frame, arguments = EXAMPLES[name]
    added = ADDED.get(name, [])
    theirs = [word for word in working_names() if word not in frame.columns + added]
    falling = [-9 - row for row in range(len(frame))]
    crowded = frame.hstack([pl.Series(word, falling) for word in theirs])
    plain, result = engine(name, frame, *arguments), engine(name, crowded, *arguments)
    assert_frame_equal(result.select(plain.columns), plain)
    assert result.columns == (crowded.columns + added if added else plain.columns)
    if added:
        # `triplets` keeps the last call and the first, in that order.
        expected = [-11, -9] if name == "triplets" else falling
        assert [word for word in theirs if result[word].to_list() != expected] == []


@pytest.mark.parametrize("name", ["_value", "_row", "_tokens", "_reward", "advantage"])
def test_a_working_name_can_be_the_metric(engine, name):
    frame = TWO_STEPS.rename({"reward": name})
    assert centered(engine, frame, weights={name: 1}) == CENTERED
    assert engine("group_stats", frame, metric=name)["reward_mean"].to_list() == [0.5, 3.0]


@pytest.mark.parametrize("name", ADDED)
def test_an_earlier_result_is_replaced(engine, name):
    frame, arguments = EXAMPLES[name]
    stale = frame.select(*(pl.lit("old").alias(column) for column in ADDED[name]), pl.all())
    assert_frame_equal(engine(name, stale, *arguments), engine(name, frame, *arguments))


# Types


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["4", "2", "10", "1", "0"])])
def test_rewards_and_steps_as_text_are_read_as_numbers(engine, dtype):
    frame = TWO_STEPS.with_columns(
        step=pl.Series(["2", "2", "10", "10"], dtype=dtype),
        reward=pl.Series(["0", "1", "2", "4"], dtype=dtype),
    )
    groups = engine("group_stats", frame)
    assert groups.select("step", "reward_mean").rows() == [(2, 0.5), (10, 3.0)]
    assert centered(engine, frame, "verl/grpo") == pytest.approx(
        oracle.grpo([0, 1]) + oracle.grpo([2, 4])
    )
    assert engine("shape_overlong", frame, 4, 2)["shaped_reward"].to_list() == [0.0, 1.0, 1.5, 3.0]
    assert engine("prompt_stats", frame)["steps"].to_list() == [[2, 10]]


def test_text_that_is_no_number_is_a_missing_reward(engine):
    numbers = {" 1 ": 1.0, "-.5": -0.5, "1e2": 100.0, "1_0_0": 100.0}
    numbers |= dict.fromkeys(["", "n/a", "true", "_1", "1_", "1,5", "nan", "inf"])
    assert one_each(engine, pl.Series("reward", list(numbers)), "reward") == list(numbers.values())


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_json_components(engine, dtype):
    numbers = {
        '{"acc": "0"}': 0.0,
        '{"acc":true}': 1.0,
        '{"macc": 7, "acc" : -2.5e-1 }': -0.25,
        '{"acc": 1, "other": NaN, "more": [-Infinity]}': 1.0,
        '{"note": "got: NaN, \\"acc\\": 7", "acc": 2}': 2.0,
        '{"inner": {"acc": 7}, "acc": 3}': 3.0,
        '{"\\u0061cc": 4}': 4.0,
    }
    numbers |= dict.fromkeys(['{"acc": "good"}', '{"acc": [1]}', '{"acc": null}', '{"ACC": 1}'])
    numbers |= dict.fromkeys(['{"acc": 1', "[1]", "", None])
    column = pl.Series("components", list(numbers), dtype=dtype)
    assert one_each(engine, column, "acc") == list(numbers.values())


@pytest.mark.parametrize("name", ["rewards/acc", "a.b", "pass@1 (%)", "é~"])
def test_a_component_can_have_any_name(engine, form, name):
    groups = engine("group_stats", held_as(form, {name: [1.0, 0.0]}), metric=name)
    assert groups["reward_mean"].to_list() == [0.5]


@pytest.mark.parametrize(("value", "number"), [("0", 0.0), (True, 1.0), (2, 2.0), ([1], None)])
def test_struct_components(engine, value, number):
    assert one_each(engine, pl.Series("components", [{"acc": value}, None]), "acc") == [
        number,
        None,
    ]


def test_categorical_token_ids_are_keys(engine):
    ids = pl.Series(["[1]", "[1]", "[]"], dtype=pl.Categorical)
    calls = CALLS.drop("prompt_key").with_columns(prompt_token_ids=ids, response_token_ids=ids)
    assert engine("triplets", calls).select("seq", "trainable").rows() == [(1, False), (2, True)]


@pytest.mark.parametrize("column", ["reward", "step"])
@pytest.mark.parametrize("value", [pl.lit([1]), pl.struct(a=1), pl.date(2026, 1, 1)])
def test_a_type_that_holds_no_numbers_is_refused(engine, column, value):
    with refuses(engine, f"The column {column} must hold numbers"):
        engine("group_stats", TWO_STEPS.with_columns(value.alias(column)))


@pytest.mark.parametrize("kind", [float, str, Decimal])
def test_a_fractional_step_rounds_halves_to_even(engine, kind):
    frame = TWO_STEPS.with_columns(step=pl.Series([kind(s) for s in ["0.5", "1.5", "2.5", "2.7"]]))
    assert engine("group_stats", frame).select("step", "n_rollouts").rows() == [
        (0, 1),
        (2, 2),
        (3, 1),
    ]


@pytest.mark.parametrize("steps", [(0.1, 0.2), ("early", "late"), (NAN, 1.0)])
def test_advantages_keep_any_distinct_steps_apart(engine, steps):
    frame = TWO_STEPS.with_columns(step=pl.Series([steps[0], steps[0], steps[1], steps[1]]))
    assert centered(engine, frame) == CENTERED


def test_a_nan_step_is_null_and_a_large_one_is_exact(engine):
    frame = TWO_STEPS.with_columns(step=pl.Series(["nan", None, str(2**60), str(2**60 + 1)]))
    assert engine("group_stats", frame)["step"].to_list() == [None, 2**60, 2**60 + 1]
    assert engine("group_stats", frame.with_columns(step=NAN))["step"].to_list() == [None]


@pytest.mark.parametrize("name", WITH_METRIC)
@pytest.mark.parametrize("step", ["late", INF, 2**64 - 1])
def test_a_step_that_is_no_integer_is_refused(engine, name, step):
    with refuses(engine, f'The column step must hold whole numbers, not "{step}".'):
        engine(name, TWO_STEPS.with_columns(step=pl.lit(step)))


# Ways to call a macro


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_macro_takes_a_parquet_path_or_a_cte(name):
    frame, arguments = EXAMPLES[name]
    frame.write_parquet("rows.parquet")
    rest = "".join(f", {argument!r}" for argument in arguments)
    for query in [
        f"from {name}('rows.parquet'{rest})",
        f"with mine as (from 'rows.parquet') from {name}('mine'{rest})",
    ]:
        result = pl.DataFrame(bare_duckdb().sql(query).to_arrow_table())
        assert_frame_equal(result, in_polars(name, frame, *arguments))


def test_macros_chain_and_take_parameters():
    TWO_STEPS.write_parquet("rows.parquet")
    query = """
        with shaped as (from shape_overlong('rows.parquet', 4, 2)),
        pushed as (from advantages('shaped', 'nemo/dr-grpo', weights := {'shaped_reward': 2})),
        pooled as (from group_stats('pushed', metric := $1))
        select reward_max, kept from filter_groups('pooled')"""
    # The shaped rewards are 0, 1 and 1.5, 3.
    assert bare_duckdb().execute(query, ["advantage"]).fetchall() == [(1.0, True), (1.5, True)]
