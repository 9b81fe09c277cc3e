"""Small runs share their work, and each gives what it gives alone."""

from pathlib import Path

import polars as pl
import pytest
from logs import table, verl, with_advantages, write
from polars.testing import assert_frame_equal

import rlgroup_frames as rf


@pytest.mark.long
def test_each_of_many_small_runs_gives_what_it_gives_alone():
    for n in range(9):
        form = "#### {}" if n == 4 else "\\boxed{{{}}}"
        rows = table(steps=2, groups=1 + n % 3, reference="1")
        for row in rows:
            row["response"] = form.format(int(row["reward"]))
        write(Path(f"logs/run{n}/log.jsonl"), with_advantages(rows) if n == 5 else rows)
    write(Path("logs/run9/1.jsonl"), verl(1))
    together = rf.read("logs")
    for name in ("run0", "run4", "run5", "run8", "run9"):
        alone = rf.read(f"logs/{name}")
        for kind in ("rollouts", "groups", "advantages", "answers", "steps", "behavior_steps"):
            own = getattr(together, kind).filter(pl.col("run_id") == name)
            assert_frame_equal(own.collect(), getattr(alone, kind).collect())
