"""A restart inside a log becomes a separate run, and nothing else is mistaken for one."""

import os
import random
from pathlib import Path

import polars as pl
import pytest
from logs import first_is_quick, write

import rlgroup_frames as rf


def make_launch(name, steps, asks="q", **fields):
    return [
        {"step": step, "prompt": f"{asks} {step} {n // 3}", "response": f"{name} {step} {n}"}
        | {"reward": n % 2, **fields}
        for step in steps
        for n in range(12)
    ]


def list_writers(run):
    """By run: who wrote each of its steps."""
    said = pl.col("response").str.extract(r"^(\w+ \d+)").unique(maintain_order=True)
    found = run.rollouts.group_by("run_id").agg(said).collect()
    return {
        name: " ".join(sorted(one.replace(" ", "") for one in who)) for name, who in found.rows()
    }


def read(rows, **options):
    return rf.read(write(Path("logs/train.jsonl"), rows).parent, **options)


def audit_logs():
    rf.audit("logs", out="store", select=["flat-groups"], report=False)
    return rf.read("store")


@pytest.mark.parametrize("asks", first_is_quick(["q", "other"]))
def test_a_restart_in_one_file(asks):
    run = read(make_launch("a", range(1, 6)) + make_launch("b", range(3, 7), asks))
    assert list_writers(run) == {"logs": "a1 a2 b3 b4 b5 b6", "logs~launch1": "a3 a4 a5"}


def test_evaluations_go_with_their_launch():
    def evaluation(name, step):
        return make_launch(name, [step], "held", split="val")

    first = [
        *make_launch("a", [1, 2]),
        *evaluation("v", 2),
        *make_launch("a", [3, 4]),
        *evaluation("v", 4),
    ]
    run = read([*first, *evaluation("w", 2), *make_launch("b", [3, 4, 5])])
    assert list_writers(run) == {"logs": "a1 a2 b3 b4 b5 w2", "logs~launch1": "a3 a4 v2 v4"}


def test_a_restart_across_rotated_files():
    os.utime(write(Path("logs/train.jsonl.2"), make_launch("a", [1, 2, 3])), (1, 1))
    os.utime(write(Path("logs/train.jsonl.1"), make_launch("a", [4, 5])), (2, 2))
    run = read(make_launch("b", [3, 4]))
    assert list_writers(run) == {"logs": "a1 a2 b3 b4", "logs~launch1": "a3 a4 a5"}


@pytest.mark.long
def test_the_ranks_of_a_launch_stay_together():
    for rank, (old, new) in enumerate(["ab", "cd"]):
        write(
            Path(f"logs/rank{rank}.jsonl"),
            make_launch(old, [1, 2, 3], old) + make_launch(new, [2], old),
        )
    assert list_writers(audit_logs()) == {"logs": "a1 b2 c1 d2", "logs~launch1": "a2 a3 c2 c3"}


def delay_groups(rows):
    dice = random.Random(0)
    groups = [rows[n : n + 3] for n in range(0, len(rows), 3)]
    groups.sort(key=lambda group: group[0]["step"] + 2 * dice.random())
    return [row for group in groups for row in group]


STEPS = range(1, 9)
ONE_LAUNCH = {
    "asynchronous": delay_groups(make_launch("a", STEPS)),
    "ranks": make_launch("a", STEPS, rank=0) + make_launch("b", STEPS[:5], rank=1),
    "unnamed ranks": make_launch("a", STEPS) + make_launch("b", STEPS, "other"),
    "ranks in turn": [
        row for at in (1, 4, 7) for n in "ab" for row in make_launch(n, range(at, at + 3), n)
    ][:-36],
    "sources": make_launch("a", STEPS, dataset="sums")
    + make_launch("b", STEPS[3:], "code", dataset="code"),
    "by prompt": sorted(make_launch("a", STEPS), key=lambda row: row["prompt"][::-1]),
    "by sample": sorted(
        make_launch("a", STEPS), key=lambda row: int(row["response"].split()[2]) % 3
    ),
    "validation": make_launch("a", STEPS) + make_launch("v", [2, 4], split="val"),
    "turns": [
        row | {"rollout_id": row["response"]}
        for turn in (0, 1)
        for row in make_launch("a", STEPS[2 * turn :], turn=turn)
    ],
}


@pytest.mark.parametrize("order", first_is_quick(ONE_LAUNCH))
def test_other_orders_are_one_launch(order):
    assert list(list_writers(read(ONE_LAUNCH[order]))) == ["logs"]


def test_the_audit_asks_where_nothing_decides():
    rows = make_launch("a", [1, 2], seed=7) + make_launch("b", [1, 2], seed=8)
    with pytest.raises(rf.RlgroupError, match=r"line 25: .* from 2 to 1.*run_id=seed.*text:NAME"):
        read(rows)
    assert list_writers(read(rows, columns={"run_id": "seed"})) == {"7": "a1 a2", "8": "b1 b2"}
    assert list_writers(read(rows, columns={"run_id": "text:all"})) == {"all": "a1 a2 b1 b2"}


@pytest.mark.long
def test_an_overwritten_log_without_steps_is_another_launch():
    for name in "ab":
        rows = make_launch(name, [1], name)
        write(Path("logs/out.jsonl"), [{k: v for k, v in r.items() if k != "step"} for r in rows])
        run = audit_logs()
    assert list_writers(run) == {"logs": "b1", "logs~launch1": "a1"}


def test_overwritten_curves_are_kept():
    for name, steps, entropy in [("a", [1, 2, 3, 4], 0.5), ("b", [3, 4, 5], 0.25)]:
        write(Path("logs/train.jsonl"), make_launch(name, steps))
        write(Path("logs/metrics.jsonl"), [{"step": step, "entropy": entropy} for step in steps])
        run = audit_logs()
    assert run.metrics.select("run_id", "step", "value").collect().rows() == [
        *[("logs", 1, 0.5), ("logs", 2, 0.5), ("logs", 3, 0.25), ("logs", 4, 0.25)],
        *[("logs", 5, 0.25), ("logs~launch1", 3, 0.5), ("logs~launch1", 4, 0.5)],
    ]
