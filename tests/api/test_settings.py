"""Settings that nobody named do no harm, and a store remembers how its logs were read."""

import gc
import json
import shlex
from pathlib import Path

import polars as pl
import pytest
from logs import changed, first_is_quick, rlgroup, table, write

import rlgroup_frames as rf

QUICK = {"report": False, "select": ["missing-reward"]}


@pytest.fixture
def log():
    return write(Path("dumps/a.jsonl"), table(2, critic=7))


def rewards(store):
    return set(rf.read(store).rollouts.collect()["reward"])


@pytest.mark.parametrize(
    "sql",
    [
        "copy (select 1) to 'diary.csv'",
        "select 1; copy (select 1) to 'diary.csv'",
        "from 'diary.csv'",
        "from read_blob('diary.csv')",
        "from glob('*')",
        "from query('from read_csv(''diary.csv'')')",
        "attach 'new.db'",
        "load json",
        "from enable_logging(storage = 'file', storage_path = 'diary.csv')",
        "set enable_external_access = true",
        "create table mine as from rollouts",
        "-- nothing",
    ],
)
def test_a_check_reaches_only_the_tables(log, sql):
    Path("diary.csv").write_text("dear,diary\n1,2\n")
    Path("own.sql").write_text(sql)
    with pytest.raises(rf.RlgroupError, match=r"(?s)own\.sql: .*(one SELECT|Permission|locked)"):
        rf.audit(log, sql_checks=["own.sql"], select=["own"])
    assert Path("diary.csv").read_text() == "dear,diary\n1,2\n"
    assert not Path("new.db").exists()


@pytest.mark.parametrize("out", first_is_quick(["store", "it's [odd]*"]))
def test_a_check_reads_tables_and_macros_wherever_the_store_is(log, out):
    Path("own.sql").write_text("with g as (from group_stats('rollouts')) from g where step = 2;")
    result = rf.audit(log, out=out, report=False, sql_checks=["own.sql"], select=["own"])
    assert len(result.evidence("own")) == 4


def test_a_typed_query_may_use_files(log):
    rf.read(log).sql("copy (select count(*) as n from rollouts) to 'n.csv'")
    assert Path("n.csv").read_text().split() == ["n", "32"]


def test_checks_run_only_from_a_named_file_and_are_not_remembered(log):
    Path("own.sql").write_text("select 1")
    Path("pyproject.toml").write_text(
        '[tool.rlgroup]\nsql_checks = ["own.sql"]\nseverity.own = "error"\n'
    )
    audit = ["audit", log, "--out", "o", "--no-report"]
    found = rlgroup(*audit)
    assert (found.status, "--config pyproject.toml" in found.err) == (2, True)
    assert rlgroup("show", log).status == 0
    assert rlgroup(*audit, "--unset", "sql_checks").status == 0
    assert rlgroup(*audit, "--config", "pyproject.toml").status == 1
    assert "own.sql" not in Path("o/manifest.json").read_text()
    assert "own" not in rf.audit("o").findings["name"]


@pytest.mark.long
def test_code_that_an_old_store_remembers_is_not_run(log):
    rf.audit(log, out="o", **QUICK)
    Path("own.sql").write_text("select 1")
    manifest = json.loads(Path("o/manifest.json").read_text())
    manifest["settings"] |= {"sql_checks": ["own.sql"], "select": ["own", "dead-reward"]}
    Path("o/manifest.json").write_text(json.dumps(manifest))
    for source in ("o", rf.read("o")):
        assert rf.audit(source).findings["name"].to_list() == ["dead-reward"]


@pytest.mark.long
def test_the_settings_file_is_named(log, monkeypatch):
    Path("rlgroup.toml").write_text('fail_on = "never"\nselect = ["missing-reward"]')
    monkeypatch.chdir("dumps")
    said = rlgroup("audit", "a.jsonl", "--out", "../o").words
    assert 'Settings ../rlgroup.toml: select = ["missing-reward"], fail_on = "never"' in said
    origin = json.loads(Path("../o/audit.json").read_text())["settings_origin"]
    assert Path("../rlgroup.toml").samefile(origin["file"])
    for command in (
        ["sql", "a.jsonl", "select 1", "--json"],
        ["compare", "a.jsonl", "./a.jsonl"],
        ["watch", "a.jsonl", "--out", "../o", "--once", "--no-report"],
    ):
        assert rlgroup(*command).err == "Using the settings in ../rlgroup.toml\n"


def test_a_flag_left_off_means_as_before(log):
    rf.audit(log, out="o", columns={"reward": "critic"}, estimator="trl/grpo", **QUICK)
    write(Path("dumps/a.jsonl"), table(3, critic=7)[32:], "a")
    again = rf.audit(log, out="o", columns={"task_id": "group_id"}, report=False)
    assert rewards("o") == {7}
    assert 'as before: estimator = "trl/grpo"' in repr(again)
    assert len(again.findings) > 1, "how logs are judged is not remembered"
    watch = ["watch", log, "--out", "o", "--once", "--no-report"]
    rlgroup(*watch)
    assert rewards("o") == {7}
    rlgroup(*watch, "--unset", "columns")
    assert rewards("o") == {0, 1}


@pytest.mark.parametrize(
    "change",
    first_is_quick([{"unset": "columns"}, {"columns": {"reward": "reward"}}, {"no_text": True}]),
)
def test_rows_that_cannot_be_read_again_keep_their_meaning(log, change):
    rf.audit("dumps", out="o", columns={"reward": "critic"}, **QUICK)
    write(log, table(4, critic=7)[32:])
    with pytest.raises(rf.RlgroupError, match=r"new (--out )?folder"):
        rf.audit("dumps", out="o", **change, **QUICK)
    assert rewards("o") == {7}


def files_with_text(store):
    def content(path):
        raw = path.read_bytes()
        return pl.read_parquet(raw).write_json().encode() if raw.startswith(b"PAR1") else raw

    files = (path for path in Path(store).rglob("*") if path.is_file())
    return [path for path in files if b"secret " in content(path)]


@pytest.mark.long
def test_no_text_clears_a_store_and_stays_on():
    log = write(Path("a.jsonl"), changed(table(2), [0], prompt="secret other"))
    rlgroup("audit", log, "--out", "o")
    alert = {"check": "c", "severity": "error", "run_id": None, "step": 1, "reason": "new"}
    unsent = {"alert": alert | {"message": "secret x", "also": []}, "summary": "", "targets": ["t"]}
    Path("o/_store/alerts.json").write_text(json.dumps({"unsent": [unsent]}))
    assert files_with_text("o")
    gc.collect()
    rlgroup("audit", log, "--out", "o", "--no-text", "--no-report")
    assert files_with_text("o") == []
    Path("rlgroup.toml").write_text("no_text = false")
    rlgroup("audit", log, "--out", "o")
    with pytest.raises(rf.RlgroupError, match="keeps no text"):
        rf.audit(rf.read(log), out="o")
    assert files_with_text("o") == []
    rlgroup("audit", log, "--out", "o", "--unset", "no_text", "--no-report")
    assert files_with_text("o")


@pytest.mark.long
def test_the_hint_of_compare_can_be_pasted():
    for name in ("a; b", "c's"):
        write(Path("all runs", name, "log.jsonl"), table(1, response=name))
    hint = rlgroup("compare", "all runs", "all runs").err.partition("as in ")[2].rstrip(".\n")
    assert shlex.split(hint) == ["all runs@a; b"]
