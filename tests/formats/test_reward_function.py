"""The documented recipe for trainers that dump nothing."""

import re
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from logs import ROOT, flagged

import rlgroup_frames as rf


@pytest.mark.long
def test_the_recipe_for_a_reward_function_writes_a_log_that_audits():
    page = (ROOT / "docs/hooks.md").read_text("utf-8")
    (recipe,) = re.findall(r"(?ms)^```python\n(.*?def log_rollouts.*?)^```", page)
    defined = {}
    exec(recipe, defined)

    def reward(n):
        prompt, answer = f"What is {n // 4} + 1?", str(n // 4 + 1)
        response = f" It is {answer if n % 4 else 99}."
        defined["log_rollouts"]([prompt + response], [prompt], [answer], [float(n % 4 > 0)], 4)

    # OpenRLHF scores each rollout alone, in a thread of its own.
    for _epoch in range(2):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(reward, range(24)))
    audit, run = rf.audit("rollouts"), rf.read("rollouts")
    assert run.groups.select("n_rollouts", "reward_mean").collect().rows() == [(4, 0.75)] * 12
    first = run.rollouts.filter(pl.col("reward") == 0, reference="1").collect()
    assert first.select("prompt", "response").rows() == [("What is 0 + 1?", " It is 99.")] * 2
    assert "error" not in flagged(audit).values()
