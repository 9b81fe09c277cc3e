"""Stores that each release wrote open whole, and go on growing."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from logs import ROOT, TABLES, rlgroup
from polars.testing import assert_frame_equal
from released_logs import STORES
from stores import snapshot

import rlgroup_frames as rf

RELEASES = ["0.1.0", "0.2.0"]
CASES = [f"{release}/{name}" for release in RELEASES for name in STORES]
QUICK = ["0.1.0/csv", "0.2.0/no-text"]


@pytest.fixture(
    params=[c if c in QUICK else pytest.param(c, marks=pytest.mark.long) for c in CASES]
)
def name(request):
    shutil.unpack_archive(ROOT / f"tests/data/release-{request.param}.zip", "store")
    return request.param.split("/")[1]


def published(table):
    return pl.read_parquet(f"store/{table}.parquet")


def test_it_opens_without_its_logs_and_is_not_changed(name):
    before, run = snapshot("store"), rf.read("store")
    for table in TABLES:
        written = published(table)
        assert_frame_equal(getattr(run, table).select(written.columns).collect(), written)
    assert run.sql("from findings").equals(published("findings"))
    assert snapshot("store") == before


def test_an_audit_without_its_logs_keeps_every_row_and_setting(name):
    rollouts = published("rollouts")
    summary = json.loads(Path("store/audit.json").read_bytes())
    result = rlgroup("audit", "store", "--only-new", "--no-report", "--json")
    assert_frame_equal(published("rollouts").select(rollouts.columns), rollouts)
    again = json.loads(result.out)
    assert (again["lines"], again["passed_over"]) == (summary["lines"], summary["passed_over"])
    assert again["settings"].items() >= (summary["settings"] | {"only_new": True}).items()
    for old_run, run in zip(summary["runs"], again["runs"], strict=True):
        for key in ("run_id", "format", "fields", "rollouts", "repeated_rows", "reward_weights"):
            assert run[key] == old_run[key]


def test_appended_rows_join_their_old_groups(name):
    make, grow, settings = STORES[name]
    key = ["run_id", "split", "step", "group_id"]
    old = published("groups").select(*key, before="n_rollouts")
    make(Path(name))
    grow(Path(name))
    rf.audit(name, out="store", report=False, **settings)
    both = published("groups").join(old, key, "full", nulls_equal=True)
    added = (both["n_rollouts"] - both["before"].fill_null(0)).to_list()
    # TRL writes whole steps: four new groups of eight. The others gain a row in an old group.
    assert sorted(n for n in added if n != 0) == ([8] * 4 if name == "trl" else [1])
    assert len(both) == len(old) + (4 if name == "trl" else 0)
