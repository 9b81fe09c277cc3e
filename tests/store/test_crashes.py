"""Kills, a full disk, two audits at once, and stores that must be left alone."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import polars as pl
import psutil
import pytest
from logs import ROOT, TABLES, python, rlgroup, verl, write
from stores import assert_same, snapshot

import rlgroup_frames as rf

SCRIPT = ROOT / "tests/scripts/dying_audit.py"
AUDIT = [sys.executable, "-m", "rlgroup_frames", "audit", "logs", "--no-report", "--out"]


@pytest.fixture(params=["first audit", "later audit"])
def expected(request):
    # How a store survives does not depend on how many checks there are.
    Path("rlgroup.toml").write_text('select = ["unreadable-lines", "flat-groups"]')
    write(Path("logs/1.jsonl"), verl(1))
    if request.param == "later audit":
        rf.audit("logs", out="store", report=False, config=True)
        write(Path("logs/1.jsonl"), verl(1)[::-1])  # its part is replaced
    write(Path("logs/2.jsonl"), [*verl(2), "noise\n"])
    rf.audit("logs", out="expected", report=False, config=True)
    return "expected"


def assert_whole_and_converging(store, expected):
    for path in Path(store).rglob("*.parquet"):
        if "_store" not in path.parts:
            pl.read_parquet(path)
    for path in Path(store).glob("*.json"):
        json.loads(path.read_bytes())
    if Path(store, "audit.json").exists():
        (run,) = json.loads(Path(store, "audit.json").read_bytes())["runs"]
        assert len(pl.read_parquet(Path(store, "rollouts.parquet"))) == run["rollouts"]
        assert len(pl.read_parquet(Path(store, "groups.parquet"))) == run["groups"]
    rf.audit("logs", out=store, report=False, config=True)
    assert_same(store, expected)


def contents(store):
    """Equal for two copies between which nothing changed."""
    paths = sorted(store.rglob("*"))
    return tuple((path.relative_to(store), path.is_file() and path.read_bytes()) for path in paths)


@pytest.mark.long
def test_a_kill_at_each_write_point(expected):
    result = python(SCRIPT, "logs", Path("store").absolute(), "copies")
    assert result.returncode == 0, result.stderr
    copies = list(Path("copies").iterdir())
    assert len(copies) > 15
    for copy in {contents(copy): copy for copy in copies}.values():
        assert_whole_and_converging(copy, expected)


@pytest.mark.long
@pytest.mark.parametrize("change", [8, 25])
def test_a_real_kill_leaves_no_lock(expected, change):
    assert python(SCRIPT, "logs", "store", "copies", change).returncode == -signal.SIGKILL
    assert_whole_and_converging("store", expected)


@pytest.mark.long
@pytest.mark.parametrize("kilobytes", [8, 20, 36])
def test_a_full_disk(expected, kilobytes):
    Path("disk").mkdir()
    mount = ["unshare", "-rm", "sh", "-c"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*mount, "mount -t tmpfs tmpfs disk"], capture_output=True).returncode
    ):
        pytest.skip("this system cannot mount a small file system in a namespace")
    used = sum(-(-len(content) // 4096) * 4 for content in snapshot("store").values())
    script = (
        f"mount -t tmpfs -o size={used + kilobytes}k tmpfs disk; "
        "[ -e store ] && cp -r store disk/store; "
        '"$@" disk/store; status=$?; cp -r disk/store after; exit $status'
    )
    result = subprocess.run([*mount, script, "sh", *AUDIT], capture_output=True, text=True)
    assert result.returncode == 2
    assert "No space left on device" in result.stderr
    assert "Traceback" not in result.stderr
    assert_whole_and_converging("after", expected)


@pytest.mark.long
def test_two_audits_at_once(expected):
    audits = [subprocess.Popen([*AUDIT, "store"], stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [audit.wait() for audit in audits] == [1, 1]
    assert_same("store", expected)


@pytest.mark.long
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_audit_leaves_no_workers(how):
    line = json.dumps(verl(1)[0]) + "\n"
    write(Path("logs/1.jsonl"), [line * (140_000_000 // len(line))])
    with subprocess.Popen(
        [*AUDIT, "store", "--workers", "2"], stderr=subprocess.PIPE, text=True
    ) as audit:
        while not list(Path("store/_store/parts").glob("*")):
            assert audit.poll() is None
            time.sleep(0.02)
        children = psutil.Process(audit.pid).children()
        assert children
        audit.send_signal(how)
        errors = audit.stderr.read()  # ends when the worker has closed it too
    assert (audit.returncode, errors.strip()) == (
        (-how, "") if how == signal.SIGKILL else (130, "Interrupted.")
    )
    _, alive = psutil.wait_procs(children, timeout=1)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    Path("logs/1.jsonl").unlink()


def test_a_newer_store_is_refused_untouched():
    rf.audit(write(Path("logs/1.jsonl"), verl(1)), out="store", report=False)
    manifest = Path("store/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 999}))
    before = snapshot("store")
    for command in (
        ["audit", "logs", "--out", "store"],
        ["audit", "store"],
        ["sql", "store", "from groups"],
    ):
        result = rlgroup(*command)
        assert (result.status, "Upgrade" in result.err) == (2, True)
    assert snapshot("store") == before


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_of_other_things_is_refused_untouched(name):
    write(Path("logs/1.jsonl"), verl(1))
    before = snapshot(write(Path("mine", name), ["{}"]).parent)
    assert "left untouched" in rlgroup("audit", "logs", "--out", "mine").err
    assert (snapshot("mine"), len(list(Path("mine").iterdir()))) == (before, 1)


def test_reading_a_store_does_not_change_it():
    rf.audit(write(Path("logs/1.jsonl"), verl(1)), out="store", report=False)
    before = snapshot("store")
    assert len(rf.read("store", group_by="position:8").groups.collect()) == 2
    assert rf.audit(rf.read("store"), out="copy", report=False).findings.height > 30
    assert snapshot("store") == before
    assert_same("store", "copy")


@pytest.mark.long
def test_a_store_of_format_1_opens_whole():
    shutil.unpack_archive(ROOT / "tests/data/store-1.zip", "store")
    written = {name: pl.read_parquet(f"store/{name}.parquet") for name in TABLES}
    assert all(len(frame) for frame in written.values())
    shutil.rmtree("store/_store/derived")
    rf.audit("store", out="store", report=False)
    for name, frame in written.items():
        now = pl.read_parquet(f"store/{name}.parquet").select(frame.columns)
        pl.testing.assert_frame_equal(now, frame)
