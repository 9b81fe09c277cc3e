"""Helpers that compare two stores, or one store before and after."""

import json
from pathlib import Path

import polars as pl
from logs import TABLES
from polars.testing import assert_frame_equal


def assert_same(first, second):
    for name in TABLES:
        frames = [pl.read_parquet(Path(store, f"{name}.parquet")) for store in (first, second)]
        if Path(first, f"{name}.parquet").is_dir() and "step" in frames[0]:
            # Where a log mixes its steps, their order follows how the store was divided.
            frames = [rows.sort("run_id", "split", "step", maintain_order=True) for rows in frames]
        assert_frame_equal(*frames, check_row_order=name != "requests" and name != "triplets")
    results = [json.loads(Path(store, "audit.json").read_bytes()) for store in (first, second)]
    checks = [
        [{k: v for k, v in c.items() if not k.startswith("new")} for c in r["checks"]]
        for r in results
    ]
    assert checks[0] == checks[1]
    assert results[0]["lines"] == results[1]["lines"]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
