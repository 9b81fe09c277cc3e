"""The engine runs registered tables wherever its jobs are sent."""

import pytest
from logs import write

import rlgroup_frames as rf
from rlgroup_frames import _workers
from rlgroup_frames._engine import partitions


@pytest.mark.long
def test_a_fresh_worker_process_makes_tables_and_all_that_they_need(tmp_path, monkeypatch):
    rows = [
        {"step": step, "prompt": "Add.", "response": f"It is {n}.", "reward": step * n}
        for step in (1, 2, 3)
        for n in (0, 1)
    ]
    log = write(tmp_path / "log.jsonl", rows)
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 2)
    monkeypatch.setattr("rlgroup_frames._engine.deriving._ROWS_PER_WORKER", 1)
    pools, start_pool = [], _workers.process_pool
    monkeypatch.setattr(_workers, "process_pool", lambda n: pools.append(n) or start_pool(n))
    groups = rf.read(log, workers=2).groups.sort("step").collect()
    assert groups["reward_mean"].to_list() == [0.5, 1.0, 1.5]
    assert pools
