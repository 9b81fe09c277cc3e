"""Runs whose rows learn their step from other rows give the same tables when they are divided."""

import random
from pathlib import Path

import polars as pl
import pytest
from logs import TABLES, as_json, call, first_is_quick, reward, write
from polars.testing import assert_frame_equal

import rlgroup_frames as rf
from rlgroup_frames._engine import partitions


def interleaved(rng, rollouts):
    """Each rollout's lines in order, with a few rollouts under way at a time."""
    lines, waiting = [], [list(own) for own in rollouts]
    while waiting:
        lines.append(rng.choice(waiting[:5]).pop(0))
        waiting = [own for own in waiting if own]
    return lines


def events(rng, *, described):
    rollouts, descriptions = [], []
    for n in range(96):
        name, task = f"r{n}", n // 4 % 15
        own = [call([1, task + 2], rollout=name), call([1, task + 2, 9, 5], rollout=name)]
        own.append(reward(float(rng.random() < 0.5), name))
        if rng.random() < 0.2:  # an abandoned attempt, with another prompt
            own.insert(0, call([7, 7], rollout=name) | {"attempt_id": "old"})
        rollouts.append(own[: rng.choice([1, 4, 4, 4, 4])])
        if described and n % 13:
            about = {"rollout_id": name, "input": {"question": task}, "is_train": n < 88}
            status = {"state": "succeeded", "created_at": float(n)}
            descriptions.append(about | {"status": status, "metadata": {"batch_idx": n // 12}})
    write(Path("logs/events.jsonl"), interleaved(rng, rollouts))
    if described:
        write(Path("logs/rollouts.jsonl"), descriptions)


def episode(rng, n):
    work = {"type": "train", "step": n // 12}
    trace = {"id": f"t{n}", "rewards": {"right": float(rng.random() < 0.5)}}
    about = {"id": f"e{n}", "group": {"id": f"g{n // 4}"}, "task": {"key": f"k{n // 4 % 15}"}}
    return about | {"run": {"work": work}, "traces": [trace]}


def annotated_stream(rng):
    traces, notes = Path("logs/monitors/file/traces"), []
    write(traces / "stream/00000.jsonl", interleaved(rng, [[episode(rng, n)] for n in range(120)]))
    for group in range(21):  # the last steps have no annotation yet
        step = group // 3 + rng.randrange(3)
        for n in range(4 * group, 4 * group + rng.choice([0, 3, 4, 4])):
            info = {"effective": True, "ship": {"step": step}, "advantage": rng.random() - 0.5}
            notes.append({"version": 1, "branches": [], "trace_id": f"t{n}", "info": info})
    write(traces / "annotations/orch/00000.jsonl", notes)


def step_folders(rng):
    for group in range(24):
        episodes, arrived = [episode(rng, 4 * group + n) for n in range(4)], group // 3
        trained = episodes[: rng.choice([0, 3, 4, 4])]
        for step, kind, some in [
            (arrived, "all", episodes),
            (arrived + rng.randrange(3), "effective", trained),
        ]:
            if some:
                write(Path(f"logs/rollouts/step_{step}/train/{kind}/traces.jsonl"), some, "a")


LOGS = {
    "bare events": lambda rng: events(rng, described=False),
    "described events": lambda rng: events(rng, described=True),
    "annotated stream": annotated_stream,
    "step folders": step_folders,
}


@pytest.mark.parametrize("kind", first_is_quick(LOGS))
def test_a_divided_run_gives_what_the_whole_one_does(kind, monkeypatch):
    LOGS[kind](random.Random(0))
    whole = rf.audit("logs", out="whole", report=False)
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 110)
    monkeypatch.setattr(partitions, "_TAIL_DIVISOR", 1)
    divided = rf.audit("logs", out="divided", report=False)
    files = [list(Path(store, "advantages.parquet").iterdir()) for store in ("whole", "divided")]
    assert len(files[0]) == 1 < len(files[1])
    for name in TABLES:
        frames = [pl.read_parquet(f"{store}/{name}.parquet") for store in ("whole", "divided")]
        assert_frame_equal(*frames, check_row_order=False)
    # Evidence is listed partition by partition, so its first rows may be others.
    checks = [[c | {"examples": None} for c in as_json(a)["checks"]] for a in (whole, divided)]
    assert checks[0] == checks[1]
    for evidence in Path("whole/evidence").iterdir():
        other = pl.read_parquet(Path("divided/evidence", evidence.name))
        assert_frame_equal(pl.read_parquet(evidence), other, check_row_order=False)


@pytest.mark.long
@pytest.mark.parametrize("settings", [{"group_by": "position:4"}, {"estimator": "verl/gdpo"}])
def test_bare_events_stay_whole_where_groups_or_advantages_need_it(settings, monkeypatch):
    events(random.Random(0), described=False)
    whole = rf.read("logs", **settings).advantages.collect()
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 160)
    assert_frame_equal(whole, rf.read("logs", **settings).advantages.collect())
