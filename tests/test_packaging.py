"""The package away from its checkout, and the SQL away from the package."""

import json
import re
import tomllib
import zipfile
from pathlib import Path

import pytest
from logs import ROOT, RUNS, SAMPLES, python

import rlgroup_frames as rf


@pytest.mark.long
def test_a_built_wheel_audits():
    built = python(
        "-m", "hatchling", "build", "-t", "wheel", "-d", Path("dist").absolute(), cwd=ROOT
    )
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert Path("site/rlgroup_frames/py.typed").exists()
    script = (
        "import sys, rlgroup_frames as rf; rf.audit(sys.argv[1], out='o');"
        "print(rf.__file__, rf.read('o').sql(\"from group_stats('rollouts')\").height)"
    )
    result = python(
        "-c", script, RUNS / "trl-plain", env={"PYTHONPATH": str(Path("site").absolute())}
    )
    assert result.stdout.split() == [str(Path("site/rlgroup_frames/__init__.py").absolute()), "108"]
    assert Path("o/report.html").exists()


def test_every_dependency_is_imported():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    source = "\n".join(path.read_text("utf-8") for path in ROOT.glob("rlgroup_frames/**/*.py"))
    imported = set(re.findall(r"(?m)^ *(?:from|import) (\w+)", source))
    assert {re.match(r"[\w-]+", line)[0] for line in listed} - imported == set()


@pytest.mark.parametrize(
    ("scripts", "source"),
    [
        (sorted(ROOT.glob("sql/*.sql")), "it's [here]/rollouts.parquet/*"),
        (["it's [here]/init.sql"], "rollouts"),
    ],
    ids=["sql folder", "init.sql"],
)
def test_a_bare_duckdb_answers(scripts, source):
    rf.audit(SAMPLES / "verl/v1_train", out="it's [here]", report=False)
    script = (
        "import sys, json; sys.modules['rlgroup_frames'] = sys.modules['polars'] = None\n"
        "import duckdb\n"
        "for path in sys.argv[2:]: duckdb.execute(open(path).read())\n"
        "result = duckdb.execute('select n_rollouts from group_stats($1)', [sys.argv[1]])\n"
        "print(json.dumps(result.fetchall()))"
    )
    result = python(
        "-c", script, source.replace("[", "[[]") + ".parquet" * ("*" in source), *scripts
    )
    assert json.loads(result.stdout or "null") == [[4]] * 4, result.stderr
