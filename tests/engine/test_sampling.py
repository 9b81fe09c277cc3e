"""The one sample of a run, and the threads that derive its partitions."""

from collections import Counter

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import rlgroup_frames
from rlgroup_frames._engine import partitions
from rlgroup_frames._tables.plan import _choose_sample_rate


@pytest.mark.parametrize("chars", [10, 4_000, 500_000])
@pytest.mark.parametrize("rows", [300, 3_999, 4_001, 70_000, 9_000_000])
def test_the_sample_is_bounded_and_keeps_enough_long_rollouts(rows, chars):
    run = partitions.StoredRun("run", "verl", rows=Counter({(None, 1): rows}), chars=rows * chars)
    assert min(rows, 2000) <= rows * _choose_sample_rate(run) <= 32_000


def test_partitions_in_threads_give_the_same_sample_and_sums(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 8)
    rows = [
        {"step": step, "prompt": f"task {n // 4}", "response": f" word {n}\n", "reward": n % 3}
        for step in range(2)
        for n in range(8)
    ]
    pl.DataFrame(rows).write_ndjson(log := tmp_path / "log.jsonl")
    alone, threaded = (rlgroup_frames.read(log, workers=n)._tables for n in (1, 2))
    assert len(threaded.files_by_partition("examined")) == 2
    assert threaded.frame("sample")["words"].to_list() == [f"word {n}" for n in range(8)] * 2
    assert_frame_equal(threaded.frame("sums"), alone.frame("sums"))
