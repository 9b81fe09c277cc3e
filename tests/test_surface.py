"""What a release promises to keep. A new line is added to the snapshot; none may leave it."""

import inspect
import json

import polars as pl
import pytest
from engines import bare_duckdb
from logs import ROOT, RUNS, SAMPLES, python, rlgroup

import rlgroup_frames as rf
from rlgroup_frames._checks import CHECKS
from rlgroup_frames._cli import cli
from rlgroup_frames._config import Settings
from rlgroup_frames._report.charts import CHARTS
from rlgroup_frames._sources import SOURCES
from rlgroup_frames._transforms.presets import ESTIMATORS, RULES
from rlgroup_frames.schema import TABLES

MACROS = """select function_name, parameters from duckdb_functions()
    where not internal and not starts_with(function_name, '_')"""


def arguments(name, function):
    yield f"python {name}"
    for n, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else n
        yield f"python {name} {place} {parameter.replace(annotation=parameter.empty)}"


def surface():
    for name in rf.__all__:
        value = getattr(rf, name)
        yield from arguments(name, value) if inspect.isfunction(value) else [f"python {name}"]
        for member, inner in vars(value).items() if inspect.isclass(value) else ():
            if not member.startswith("_"):
                full = f"{name}.{member}"
                yield from arguments(full, inner) if callable(inner) else [f"python {full}"]
    for name, parameters in bare_duckdb().sql(MACROS).fetchall():
        yield from (f"macro {name} {n} {parameter}" for n, parameter in enumerate(parameters))
    run = rf.read(RUNS / "trl-plain")
    comparison = rf.compare(run, run)
    schemas = {name: table.schema for name, table in TABLES.items()}
    results = {
        "pass_at_k": rf.pass_at_k(run.rollouts),
        "filter_groups": rf.filter_groups(run.groups),
    }
    results |= {"whatif": run.whatif(), "curate": run.curate(), "backtest": run.backtest()}
    results |= {"compare.summary": comparison.summary, "compare.prompts": comparison.prompts}
    for name, schema in (schemas | {k: v.collect_schema() for k, v in results.items()}).items():
        yield from (f"column {name} {column} {dtype}" for column, dtype in schema.items())
    for name, command in cli.commands.items():
        yield f"command {name}"
        yield from (
            f"command {name} {parameter.opts[0]}"
            for parameter in command.params
            if parameter.opts[0][0] == "-"
        )
    document = rf.audit(run)._summary
    parts = {"": document, "checks.": document["checks"][0], "runs.": document["runs"][0]}
    parts |= {f"{name}.": document[name] for name in ("replay", "lines", "update")}
    yield from (f"json {prefix}{key}" for prefix, part in parts.items() for key in part)
    named = {
        "check": CHECKS,
        "format": SOURCES,
        "estimator": ESTIMATORS,
        "rule": RULES,
        "chart": CHARTS,
    }
    for kind, names in (named | {"setting": Settings.__struct_fields__}).items():
        yield from (f"{kind} {name}" for name in names)


def test_the_surface_is_the_snapshot():
    assert sorted(surface()) == (ROOT / "tests/data/surface.txt").read_text().splitlines()
    assert len(rf.__all__) <= 24


def test_a_macro_has_its_functions_options():
    for name, parameters in bare_duckdb().sql(MACROS).fetchall():
        assert parameters[1:] == list(inspect.signature(getattr(rf, name)).parameters)[1:]


@pytest.mark.parametrize(
    "source", [RUNS / "trl-plain", SAMPLES / "agent_lightning", SAMPLES / "verl/v1_train"]
)
def test_written_tables_have_the_documented_schema(source):
    rf.audit(source, out="o", report=False)
    for name, table in TABLES.items():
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
        (["audit", SAMPLES / "verl", "--group-by", "seed"], 2, "No rollout has a 'seed'"),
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


def test_help_imports_no_engine():
    result = python("-X", "importtime", "-m", "rlgroup_frames", "--help")
    assert "audit" in result.stdout
    assert not [name for name in ("polars", "duckdb", "pyarrow", "altair") if name in result.stderr]
