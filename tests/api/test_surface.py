"""The public surface changes only on purpose, and behaves as the manual says."""

import inspect
import json
from pathlib import Path

import polars as pl
import pytest
from engines import bare_duckdb
from logs import RUNS, SAMPLES, SNAPSHOT, call, first_is_quick, nemo, python, rlgroup, write
from surface import MACROS, surface
from xxhash import xxh3_128_hexdigest

import rlgroup_frames as rf
from rlgroup_frames.schema import TABLES


def test_the_surface_is_the_snapshot():
    assert sorted(surface()) == SNAPSHOT, "see tests/surface.py"


def test_keys_are_the_documented_digests():
    row = {"input": "2 + 2 ≤ ?", "output": "It is 4.", "gts": "4", "score": 1.0, "step": 1}
    names = ["prompt_key", "response_key", "reference_key"]
    keys = rf.read(write(Path("v/1.jsonl"), [row])).rollouts.select(names).collect().row(0)
    assert keys == tuple(xxh3_128_hexdigest(row[n].encode()) for n in ("input", "output", "gts"))
    for log in (nemo([5, 6], 1.0), call([5, 6])):
        rollouts = rf.read(write(Path("1.jsonl"), [log])).rollouts.collect()
        assert rollouts["prompt_key"].item() == xxh3_128_hexdigest(b"[5,6]")


def test_a_macro_has_its_functions_options():
    for name, parameters in bare_duckdb().sql(MACROS).fetchall():
        assert parameters[1:] == list(inspect.signature(getattr(rf, name)).parameters)[1:]


@pytest.mark.parametrize(
    "source",
    first_is_quick([RUNS / "trl-plain", SAMPLES / "agent_lightning", SAMPLES / "verl/v1_train"]),
)
def test_written_tables_have_the_documented_schema(source):
    rf.audit(source, out="o", report=False)
    run = rf.read("o")
    for name, table in TABLES.items():
        assert run.sql(f"from {name}").schema == table.schema
        if name == "messages":  # its text is stored once, in `rollouts`
            assert [*pl.read_parquet("o/messages.parquet").columns, "text"] == list(table.columns)
        elif name == "tool_calls":  # so are the results
            stored = pl.read_parquet("o/tool_calls.parquet").select(pl.exclude("^result_.*$"))
            assert stored.schema == pl.DataFrame(schema=table.schema).drop("result").schema
        else:
            assert pl.read_parquet(f"o/{name}.parquet").schema == table.schema


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["audit", SAMPLES / "verl/legacy_train"], 0, "checks passed"),
        (["audit", SAMPLES / "verl/legacy_nan"], 1, "non-finite-reward"),
        (["audit", "nowhere"], 2, "nowhere does not exist"),
        (["audit"], 2, "Missing argument"),
        (["audit", SAMPLES / "verl", "--format", "vrel"], 2, "Did you mean 'verl'?"),
        (["audit", SAMPLES / "verl", "--group-by", "position:0"], 2, "positive number"),
        (
            ["audit", SAMPLES / "verl/legacy_train", "--group-by", "seed"],
            2,
            "No rollout has a 'seed'",
        ),
        (["audit", SAMPLES / "verl", "--estimator", "grpo"], 2, "Unknown estimator"),
        (["audit", SAMPLES / "verl", "--column", "reward"], 2, "is not NAME=FIELD"),
        (["audit", SAMPLES / "trl", "--reward-weights", "accuracy=1"], 2, "'accuracy_reward'?"),
        (["sql", SAMPLES / "trl", "from group"], 2, "Parser Error"),
        (["explain", "flat"], 2, "Unknown check"),
        (["repro", SAMPLES / "trl", "non-finite-reward"], 2, "nothing to reproduce"),
    ],
)
def test_exit_statuses(arguments, status, message):
    result = rlgroup(*arguments)
    assert result.status == status
    assert message in (result.err if status == 2 else result.out)


def test_sql_prints_strict_json():
    result = rlgroup(
        "sql", SAMPLES / "trl", "select 'nan'::double a, sum(1) b, 1.5 c, [1] d", "--json"
    )
    assert json.loads(result.out) == [{"a": None, "b": 1, "c": 1.5, "d": [1]}]


@pytest.mark.long
def test_help_imports_no_engine():
    result = python("-X", "importtime", "-m", "rlgroup_frames", "--help")
    assert "audit" in result.stdout
    assert not [name for name in ("polars", "duckdb", "pyarrow", "altair") if name in result.stderr]
