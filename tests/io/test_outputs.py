"""Every command overwrites or deletes only what it wrote."""

import json
from pathlib import Path

import pytest
from logs import changed, first_is_quick, rlgroup, table, write

import rlgroup_frames as rf

QUICK = {"report": False, "select": ["missing-reward"]}


def logged(steps):
    rows = changed(table(steps), [1], reward=None)
    write(Path("data.jsonl"), [{"prompt": row["prompt"]} for row in rows[::4]])
    return write(Path("log.jsonl"), rows)


WRITERS = {
    "mine.xml": lambda log, out: rf.audit(log, junit=out, **QUICK),
    "mine.csv": lambda log, out: rf.read(log).curate(out=out),
    "mine.parquet": lambda log, out: rf.read(log).curate(out=out),
    "mine.jsonl": lambda log, out: rf.read(log).next_dataset("data.jsonl", out),
    "mine.log": lambda log, out: rf.read(log).repro("missing-reward", out),
}


@pytest.mark.parametrize("name", first_is_quick(WRITERS))
def test_an_output_replaces_only_our_own(name):
    out, theirs = Path(name), '<testsuites><testsuite name="pytest"/></testsuites>'
    WRITERS[name](logged(1), out)
    WRITERS[name](logged(2), out)
    WRITERS[name](logged(2), f"fresh-{name}")
    assert out.read_bytes() == Path(f"fresh-{name}").read_bytes()
    out.write_text(theirs)
    with pytest.raises(rf.RlgroupError, match="left untouched"):
        WRITERS[name](logged(2), out)
    assert out.read_text() == theirs


@pytest.mark.long
def test_prompts_writes_only_a_dataset_and_prints_the_list():
    refused = rlgroup("prompts", logged(1), "--out", "new.csv")
    assert (refused.status, Path("new.csv").exists()) == (2, False)
    assert len(json.loads(rlgroup("prompts", "log.jsonl", "--json").out)) == 4


@pytest.mark.parametrize("text", ['{"rollout": 3, "reward": 1}', '{"rollout":\n {"id": 3}}'])
def test_pull_leaves_a_lookalike_alone(text):
    Path("mine.jsonl").write_text(text)
    with pytest.raises(rf.RlgroupError, match="not a rollout archive"):
        rf.pull("http://127.0.0.1:1", "mine.jsonl")
    assert Path("mine.jsonl").read_text() == text


@pytest.mark.long
def test_a_users_files_in_a_store_stay_and_our_stale_ones_go():
    Path("own.sql").write_text("select 1")
    rf.audit(logged(1), out="o", report=False, sql_checks=["own.sql"], select=["own"])
    names = ["evidence/picked.parquet", "evidence/plots/a.png", "rollouts.parquet/README"]
    mine = [write(Path("o", name), ["mine"]) for name in names]
    rf.audit(logged(2), out="o", **QUICK)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    evidence = {path.name for path in Path("o/evidence").iterdir()}
    assert evidence == {"picked.parquet", "plots", "missing-reward.parquet"}
    assert Path("o/rollouts.parquet/000000.parquet").exists()
    Path("own.sql").rename("picked.sql")
    with pytest.raises(rf.RlgroupError, match="in the way"):
        rf.audit("log.jsonl", out="o", report=False, sql_checks=["picked.sql"], select=["picked"])
    assert (mine[0].read_text(), Path("o/audit.json").exists()) == ("mine", True)
