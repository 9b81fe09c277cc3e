"""Everything that a program can depend on, one fact a line.

After adding to the public surface, write the snapshot again from an empty folder:
`PYTHONPATH=CHECKOUT/tests python -m surface > CHECKOUT/tests/data/surface.txt`.
"""

import inspect
import json
import re

import msgspec
from engines import bare_duckdb
from logs import ROOT, RUNS, rlgroup

import rlgroup_frames as rf
from rlgroup_frames._checks import CHECKS
from rlgroup_frames._cli import cli
from rlgroup_frames._formats import FORMATS
from rlgroup_frames._report.charts import CHARTS
from rlgroup_frames._settings import Settings
from rlgroup_frames._transforms.presets import ESTIMATORS, RULES
from rlgroup_frames.schema import TABLES

MACROS = """select function_name, parameters from duckdb_functions()
    where not internal and not starts_with(function_name, '_')"""


def surface():
    for part in (
        list_python_names,
        list_macros,
        list_columns,
        list_checks,
        list_commands,
        list_json_keys,
        list_named_things,
    ):
        yield from part()


def list_arguments(name, function):
    yield f"python {name}"
    for n, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = (
            "keyword" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else n
        )
        yield f"python {name} {place} {parameter.replace(annotation=parameter.empty)}"


def list_python_names():
    for name in rf.expr.__all__:
        yield from list_arguments(f"expr.{name}", getattr(rf.expr, name))
    for name in rf.__all__:
        value = getattr(rf, name)
        yield from list_arguments(name, value) if inspect.isfunction(value) else [f"python {name}"]
        bases = value.__mro__[::-1] if inspect.isclass(value) else ()
        ours = [vars(base) for base in bases if base.__module__.startswith("rlgroup_frames")]
        for member, inner in {k: v for members in ours for k, v in members.items()}.items():
            if not member.startswith("_"):
                full = f"{name}.{member}"
                yield from list_arguments(full, inner) if callable(inner) else [f"python {full}"]


def list_macros():
    for name, parameters in bare_duckdb().sql(MACROS).fetchall():
        yield from (f"macro {name} {n} {parameter}" for n, parameter in enumerate(parameters))
    # DuckDB does not report defaults, so they are read from the source.
    text = "\n".join(path.read_text() for path in sorted(ROOT.glob("sql/*.sql")))
    for name, heading in re.findall(r"(?s)replace macro ([a-z]\w*)\((.*?)\) as", text):
        for option, default in re.findall(r"(\w+) := (\[.*?\]|[^,\s]+)", heading):
            yield f"macro {name} default {option} {default}"


def list_columns():
    run = rf.read(RUNS / "trl-plain")
    comparison = rf.compare(run, run)
    results = {
        "pass_at_k": rf.pass_at_k(run.rollouts),
        "filter_groups": rf.filter_groups(run.groups),
        "whatif": run.whatif(),
        "curate": run.curate(),
        "backtest": run.backtest(),
        "compare.summary": comparison.summary,
        "compare.prompts": comparison.prompts,
    }
    schemas = {name: table.schema for name, table in TABLES.items()}
    for name, schema in (schemas | {k: v.collect_schema() for k, v in results.items()}).items():
        yield from (f"column {name} {column} {dtype}" for column, dtype in schema.items())


def list_checks():
    for name, check in CHECKS.items():
        yield f"check {name}"
        yield f"check {name} is {check.severity} and counts {check.unit}"
        if check.threshold:
            yield f"check {name} threshold {check.threshold[0]}"


def list_commands():
    for name, command in cli.commands.items():
        yield f"command {name}"
        for parameter in command.params:
            if (flag := parameter.opts[0]).startswith("-"):
                yield f"command {name} {flag}"
                if type(parameter.default) in (str, int, float):
                    yield f"command {name} {flag} default {parameter.default}"


def list_json_keys():
    document = json.loads(rlgroup("audit", RUNS / "trl-plain", "--json").out)
    flagged = next(check for check in document["checks"] if check["examples"])
    parts = {"": document, "checks.": flagged, "runs.": document["runs"][0]}
    parts |= {"checks.examples.": flagged["examples"][0]}
    parts |= {f"{name}.": document[name] for name in ("lines", "update", "settings_origin")}
    parts |= {"runs.replay.": document["runs"][0]["replay"]}
    yield from (f"json {prefix}{key}" for prefix, part in parts.items() for key in part)


def list_named_things():
    named = {"format": FORMATS, "estimator": ESTIMATORS, "rule": RULES, "chart": CHARTS}
    for kind, names in named.items():
        yield from (f"{kind} {name}" for name in names)
    for name, default in msgspec.to_builtins(Settings()).items():
        yield f"setting {name}"
        yield f"setting {name} default {json.dumps(default)}"


if __name__ == "__main__":
    print("\n".join(sorted(surface())))
