"""verl's dumps."""

from pathlib import Path

import pytest
from logs import SAMPLES, only, read_lines, write
from sample_logs import FAULTS, audited, notes, rollouts

import rlgroup_frames as rf


def test_misaligned_extras_are_found():
    found = only("misaligned-reward", SAMPLES / "verl/legacy_extras_misaligned")
    assert found["status"] == "flagged"


@pytest.mark.long
def test_verl_says_why_problems_that_differ_by_an_image_are_merged():
    assert "differ by an image" in notes(audited("verl-multimodal"))
    assert "image" not in notes(audited("verl-reward-extra"))


@pytest.mark.long
def test_a_verl_scorers_own_reward_key_does_not_make_validation():
    logged = [
        row for n in "123" for row in read_lines(FAULTS / f"verl-reward-extra/dumps/{n}.jsonl")
    ]
    rows = rollouts(FAULTS / "verl-reward-extra")
    assert set(rows["split"]) == {"train"}
    assert rows["reward"].to_list() == [row["score"] for row in logged]


def test_verl_validation_with_an_overlong_penalty_stays_validation():
    row = {"input": "q", "output": "a", "score": 1.0, "step": 0, "reward": 0.5}
    rows = rollouts(write(Path("dumps/0.jsonl"), [row | {"overlong_reward": -0.5}]))
    assert rows.select("split", "reward").rows() == [("validation", 0.5)]


def test_a_dump_without_ids_says_that_two_uses_of_a_prompt_are_merged():
    shown = repr(rf.read(SAMPLES / "verl/legacy_train"))
    assert "a prompt used twice in a step is one group" in " ".join(shown.split())
