"""Seeded synthetic logs that cost by the row, file, run or shape instead of by the byte."""

import json
import random
from pathlib import Path

import polars as pl

GROUP, STEP = 8, 1024


def rows(count: int, seed: int = 0, first_step: int = 1) -> list[dict[str, object]]:
    rng = random.Random(seed)
    return [
        {
            "step": first_step + n // STEP,
            "group_id": f"{seed}-{n // GROUP}",
            "prompt": f"What is {seed} + {n // GROUP}?",
            "response": f"It is {rng.randrange(10**6)}.",
            "reward": float(rng.random() < 0.5),
        }
        for n in range(count)
    ]


def lines(records: list[dict[str, object]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def short_rows(folder: Path, count: int) -> None:
    pl.DataFrame(rows(count)).write_parquet(folder / "rollouts.parquet")


def small_runs(folder: Path, count: int) -> None:
    """A folder for each run, with 32 rollouts."""
    for run in range(count):
        (folder / f"run{run}").mkdir()
        (folder / f"run{run}/rollouts.jsonl").write_text(lines(rows(32, run)))


def small_runs_as_one(folder: Path, count: int) -> None:
    """The rows of `small_runs`, in one file."""
    records = [row for run in range(count) for row in rows(32, run)]
    (folder / "rollouts.jsonl").write_text(lines(records))


def torn_files(folder: Path, count: int) -> None:
    """A file for each step, with one group and half a line."""
    for step in range(1, count + 1):
        whole = lines(rows(GROUP, step, first_step=step))
        (folder / f"{step}.jsonl").write_text(whole + whole[:40])


def uniform_fields(folder: Path, count: int) -> None:
    _with_fields(folder, count, chance=1)


def random_fields(folder: Path, count: int) -> None:
    _with_fields(folder, count, chance=0.5)


def _with_fields(folder: Path, count: int, chance: float) -> None:
    """Each of 12 more fields is in a row with this chance."""
    rng = random.Random(0)
    records = [
        row | {f"field_{n}": rng.randrange(100) for n in range(12) if rng.random() < chance}
        for row in rows(count)
    ]
    (folder / "rollouts.jsonl").write_text(lines(records))
