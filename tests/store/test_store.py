"""A store under changed settings, failed audits, damage, and readers beside an audit."""

import gc
import json
import os
import shutil
import tempfile
from pathlib import Path

import duckdb
import polars as pl
import pytest
from logs import TABLES, changed, first_is_quick, only, rlgroup, table, verl, write
from polars.testing import assert_frame_equal
from stores import assert_same, snapshot

import rlgroup_frames as rf
from rlgroup_frames._store import damage
from rlgroup_frames._store.folder import Store

AUDIT = ["audit", "logs", "--out", "store", "--no-report"]


@pytest.fixture
def store():
    for step in (1, 2, 3, 4):
        write(Path(f"logs/{step}.jsonl"), changed(verl(step, 3), range(4), score=0.0))
    rf.audit("logs", out="store", report=False)
    return Path("store")


@pytest.mark.parametrize(
    "mistake",
    first_is_quick(
        [
            ["--column", "reward=scroe"],
            ["--format", "slime"],
            ["--group-by", "x"],
            ["--metric", "x"],
        ]
    ),
)
def test_a_failed_audit_leaves_the_store_as_it_was(store, mistake):
    Path("logs/1.jsonl").unlink()
    write(Path("logs/5.jsonl"), verl(5))
    before = snapshot(store)
    assert rlgroup(*AUDIT, *mistake).status == 2
    assert snapshot(store) == before


@pytest.mark.long
def test_other_columns_need_all_the_logs_and_parse_them_again(monkeypatch):
    monkeypatch.setattr("rlgroup_frames._io.files._CLOCK_TICK_SECONDS", 0)
    for name in "ab":
        write(Path(name, "log.jsonl"), [row | {"judge": 0.25} for row in table()])
    judged = {"report": False, "columns": {"reward": "judge"}}
    rf.audit(["a", "b"], out="store", report=False)
    with pytest.raises(rf.RlgroupError, match="Give those logs too"):
        rf.audit("a", out="store", **judged)
    rf.audit(["a", "b"], out="store", **judged)
    assert pl.read_parquet("store/rollouts.parquet")["reward"].to_list() == [0.25] * 32


@pytest.mark.parametrize(
    "harm", first_is_quick([Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:99])])
)
@pytest.mark.parametrize("command", first_is_quick([AUDIT, ["audit", "store", "--no-report"]]))
def test_a_damaged_store_heals_from_its_logs(store, harm, command):
    shutil.copytree(store, "whole")
    for pattern in ("parts/*", "derived/*", "seen.bin"):
        for path in (store / "_store").glob(pattern):
            harm(path)
        assert rlgroup(*command).status == 0
        assert_same(store, "whole")


def decay(path):
    """Change a byte as a bad disk would, which leaves the size and time."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.long
def test_decayed_files_give_no_wrong_number(store):
    shutil.copytree(store, "whole")
    for path in [*store.glob("_store/derived/*"), store / "steps.parquet"]:
        decay(path)
    for name in TABLES:
        assert_frame_equal(*(getattr(rf.read(s), name).collect() for s in (store, "whole")))
    decay(*store.glob("_store/parts/*"))
    with pytest.raises(rf.RlgroupError, match="has lost 48 rows"):
        rf.read(store)
    assert "is damaged" in rlgroup("sql", "store", "from groups").err
    assert "are rebuilt" in rlgroup(*AUDIT, "--verbose").words
    assert_same(store, "whole")


def test_a_changed_number_in_the_manifest_is_noticed(store):
    manifest = store / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"rows":[12,', '"rows":[13,'))
    with pytest.raises(rf.RlgroupError, match="checksum does not match"):
        rf.read(store)


def test_a_watch_verifies_a_few_files_at_each_audit_and_all_in_turn(store, monkeypatch):
    monkeypatch.setattr(damage, "_BYTES_PER_TURN", 1)
    own, verified, read, seal = Store.at(store), {}, [], Store.seal
    monkeypatch.setattr(Store, "seal", lambda self, name: read.append(name) or seal(self, name))
    manifest = own.manifest()
    with damage.verify_in_turns(verified):
        damage.find_damage(own, manifest)
        assert sorted(read) == sorted(manifest.files())
        read.clear()
        decay(*store.glob("_store/parts/*"))
        lost = [log for _ in manifest.files() for log in damage.find_damage(own, manifest)[1]]
    assert sorted(read) == sorted(manifest.files())
    assert lost == manifest.logs


@pytest.mark.long
def test_without_the_logs_the_loss_is_named_and_can_be_accepted(store):
    (part,) = (store / "_store/parts").iterdir()
    write(Path("logs/5.jsonl"), verl(5))
    rlgroup(*AUDIT)
    Path("logs/1.jsonl").unlink()
    part.write_bytes(part.read_bytes()[::-1])
    result = rlgroup(*AUDIT)
    assert (result.status, "has lost 12 rows of" in result.err) == (2, True)
    assert "1.jsonl" in result.err and "2.jsonl" not in result.err
    assert "is damaged" in rlgroup("sql", "store", "from groups").err
    assert "are lost" in rlgroup(*AUDIT, "--accept-loss").words
    assert len(pl.read_parquet("store/rollouts.parquet")) == 3 * 12 + 16


def test_damaged_rows_that_a_rewritten_log_lacks_are_lost_and_not_rebuilt():
    log = write(Path("logs/rollouts.jsonl"), verl(1) + verl(2))
    rlgroup(*AUDIT)
    shutil.rmtree("store/_store/parts")
    write(log, verl(3))
    assert "has lost 32 rows" in rlgroup(*AUDIT).err


@pytest.mark.long
def test_a_glob_does_not_read_the_store_inside_it():
    Path("logs").mkdir()
    pl.DataFrame(table()).write_parquet("logs/a.parquet")
    for _ in range(3):
        rf.audit("logs/**/*.parquet", out="logs/audit", report=False)
        assert len(pl.read_parquet("logs/audit/rollouts.parquet")) == 16


@pytest.mark.long
def test_a_reader_survives_audits_beside_it_and_then_frees_its_files(store):
    run = rf.read(store)
    before = {name: getattr(rf.read(store), name).collect() for name in TABLES}
    for field in ("step", "score"):  # each reads all the logs again, into a new part
        rf.audit("logs", out=store, report=False, columns={"reward": field})
    assert all(getattr(run, name).collect().equals(frame) for name, frame in before.items())
    assert len(run.sql("from evidence_flat_groups")) == 4
    del run
    gc.collect()
    rf.audit("logs", out=store, report=False)
    assert len(list((store / "_store/parts").iterdir())) == 1


@pytest.mark.long
def test_a_finding_is_not_marked_as_seen_when_junit_cannot_be_written(store):
    write(Path("logs/5.jsonl"), changed(verl(5), [0], score=float("nan")))
    assert rlgroup(*AUDIT, "--only-new", "--junit", "logs/1.jsonl/junit.xml").status == 2
    assert rlgroup(*AUDIT, "--only-new", "--junit", "junit.xml").status == 1


@pytest.mark.long
def test_another_grouping_has_no_stale_evidence(store):
    assert len(rf.read(store).sql("from evidence_flat_groups")) == 4
    with pytest.raises(rf.RlgroupError, match="evidence_flat_groups"):
        rf.read(store, group_by="position:12").sql("from evidence_flat_groups")


@pytest.mark.long
def test_settings_can_be_unset(store):
    own = {"estimator": "trl/grpo", "reward_range": (0, 5), "ignore": ["dead-reward"]}
    rf.audit(store, out=store, report=False, **own)
    unset = [word for name in own for word in ("--unset", name)]
    result = json.loads(rlgroup("audit", store, "--no-report", "--json", *unset).out)
    assert [result["settings"][name] for name in own] == [None, None, []]


def test_a_temporary_store_goes_with_the_last_thing_that_reads_it(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path("tmp").absolute()))
    Path("tmp").mkdir()
    rollouts = rf.read(write(Path("1.jsonl"), verl(1))).rollouts.filter(reward=1.0)
    gc.collect()
    assert len(rollouts.collect()) == 8
    del rollouts
    assert list(Path("tmp").iterdir()) == []


def test_a_backslash_in_the_stores_path():
    rf.audit(write(Path("1.jsonl"), verl(1)), out="a\\b", report=False)
    with duckdb.connect() as connection:
        connection.execute(Path("a\\b/init.sql").read_text())
        assert connection.sql("select count(*) from rollouts").fetchall() == [(16,)]
    assert len(rf.read("a\\b").sql("from rollouts")) == 16


def test_weights_keep_a_missing_or_infinite_component_so():
    parts = [(1, 1), (1, 1), (1, None), (1, float("inf"))]
    rows = [{"prompt": "p", "reward": 0, "accuracy": a, "format_reward": f} for a, f in parts]
    log = write(Path("a.jsonl"), rows)
    run = rf.read(log, reward_weights={"accuracy": 1, "format_reward": 1})
    assert run.rollouts.collect()["reward"].to_list() == [2, 2, None, float("inf")]
    assert rf.audit(run).failed


def test_weights_must_suit_every_run():
    write(Path("runs/a/log.jsonl"), table(accuracy=1.0))
    write(Path("runs/b/log.jsonl"), table())
    with pytest.raises(rf.RlgroupError, match="run b has no reward component 'accuracy'"):
        rf.read("runs", reward_weights={"accuracy": 1})


def test_a_real_id_may_look_like_one_of_ours():
    rows = [row | {"rollout_id": f"solver.py#L{n}"} for n, row in enumerate(table())]
    assert only("duplicate-rollouts", write(Path("a.jsonl"), [*rows, rows[0]]))["count"] == 1
