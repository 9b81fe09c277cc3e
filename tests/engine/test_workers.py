"""Local worker processes, including those that start before their work is known."""

import os
from pathlib import Path

import pytest

from rlgroup_frames import _workers


@pytest.fixture
def pools(monkeypatch):
    started, start = [], _workers.process_pool
    monkeypatch.setattr(_workers, "process_pool", lambda n: started.append(n) or start(n))
    monkeypatch.setattr(_workers, "_BYTES_PER_EARLY_WORKER", 100)
    Path("logs/run").mkdir(parents=True)
    Path("logs/run/1.jsonl").write_text("x" * 250)
    return started


def test_workers_take_a_lambda_that_prints(capfd):
    squares = _workers.Workers(2).map(lambda n: print("noise") or n * n, range(4), 2)
    assert sorted(squares) == [0, 1, 4, 9]
    assert "noise" in capfd.readouterr().err


def test_the_first_shared_work_takes_them_over_and_ends_them(pools):
    with _workers.start_workers_early(["logs"], 2):
        assert pools == [1]
        ids = set(_workers.Workers(2).map(lambda _: os.getpid(), range(4), useful=2))
        (helper,) = ids - {os.getpid()}
        with pytest.raises(ProcessLookupError):
            os.kill(helper, 0)
    assert pools == [1]


@pytest.mark.parametrize(("path", "count"), [("logs", 1), ("logs", 3), ("absent", 2)])
def test_none_start_for_little_work(pools, path, count):
    with _workers.start_workers_early([path], count):
        assert pools == []
