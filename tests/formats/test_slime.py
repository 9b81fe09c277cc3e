"""The dumps of slime and Miles."""

import io
import os
import pickle
import zipfile
from pathlib import Path

import oracle
import polars as pl
import pytest
from logs import finding, only
from sample_logs import FAULTS, rollouts, sizes

import rlgroup_frames as rf


class Calls:
    def __reduce__(self):
        return os.mkdir, ("called",)


def test_a_pickle_cannot_call_what_it_names():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("0/data.pkl", pickle.dumps({"rollout_id": 0, "samples": [Calls()]}))
    Path("0.pt").write_bytes(content.getvalue())
    with pytest.raises(rf.RlgroupError, match="mkdir, which is not on the allow-list"):
        rf.read("0.pt")
    assert not Path("called").exists()


def test_slime_segments_are_one_rollout():
    rows = rollouts(FAULTS / "slime-segments")
    assert (len(rows), rows["n_turns"].sum(), sizes(rows)) == (72, 158, {4: 18})
    assert rows["reward"].mean() == pytest.approx(0.403, abs=5e-4)


def test_slime_train_data_gives_advantages():
    rows = rollouts(FAULTS / "slime-dump-details")
    assert sizes(rows) == {4: 18}
    for _, group in rows.group_by("step", "group_id"):
        expected = oracle.grpo(group["reward"].to_list())
        assert group["logged_advantage"].to_list() == pytest.approx(expected, abs=1e-3)


def test_slime_reward_in_a_tensor():
    rows = rollouts(FAULTS / "slime-tensor-reward")
    said = rows["response"].str.extract(r"(\d+)")
    assert len(rows) == 72
    assert rows["reward"].to_list() == (said == rows["reference"]).cast(float).to_list()


@pytest.mark.long
def test_slime_pictures_keep_problems_apart():
    rows = rollouts(FAULTS / "slime-multimodal")
    assert sizes(rows) == {4: 24}
    assert rows.group_by("step", "group_id").agg(pl.n_unique("prompt_key"))["prompt_key"].max() == 1


@pytest.mark.long
def test_miles_adapter():
    rows = rollouts(FAULTS / "miles-adapter")
    assert (set(sizes(rows)), rows["data_source"][0]) == ({4}, "a")
    assert rows["reward"].to_list()[:4] == [0, 1, 0, 0]


@pytest.mark.long
def test_no_turn_limit_is_guessed_where_nothing_was_cut():
    assert only("turn-limit", FAULTS / "slime-segments")["status"] != "flagged"


@pytest.mark.long
def test_a_batch_wide_baseline_over_segments_is_found():
    # Each of the 4 steps has 8 groups, and 17 groups are flat.
    audit = rf.audit(FAULTS / "slime-fan-out", select=["advantage-mismatch", "flat-groups"])
    causes = audit.evidence("advantage-mismatch").lazy().collect()["cause"]
    assert causes.to_list() == ["batch"] * 32
    flat = finding(audit, "flat-groups")["message"]
    assert "not 0 in 17 of them" in flat
    assert "no gradient" not in flat


@pytest.mark.long
@pytest.mark.parametrize(
    ("log", "is_noted"),
    [("slime-fan-out/rollout_data", True), ("slime-fan-out", False), ("slime-multimodal", False)],
)
def test_uneven_batches_are_noted_where_no_advantages_show_their_effect(log, is_noted):
    assert ("--dump-details" in repr(rf.read(FAULTS / log))) == is_noted
