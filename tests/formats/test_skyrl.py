"""SkyRL's evaluations."""

import polars as pl
import pytest
from sample_logs import FAULTS, rollouts

import rlgroup_frames as rf


def test_skyrl_turns_are_one_rollout():
    rows = rollouts(FAULTS / "skyrl-step-wise")
    assert (len(rows), rows["reward"].mean(), set(rows["n_turns"])) == (16, 0.375, {2})


@pytest.mark.long
def test_skyrl_default_does_not_divide():
    rows = rf.read(FAULTS / "skyrl-default-estimator").advantages.collect()
    centred = rows.select(pl.col("reward") - pl.col("reward").mean().over("group_id"))
    assert set(rows["estimator"]) == {"skyrl/dr-grpo"}
    assert rows["advantage"].to_list() == pytest.approx(centred["reward"].to_list())
