"""Atropos's groups."""

from pathlib import Path

import pytest
from logs import finding, write
from sample_logs import FAULTS, rollouts

import rlgroup_frames as rf


@pytest.mark.long
def test_atropos_masks_that_cover_one_message_do_not_mix_prompts():
    def episode(answer):
        return [
            {"role": "user", "content": "Go"},
            {"role": "agent", "content": answer},
            {"role": "environment", "content": "ok"},
        ]

    group = {"tokens": [[1, 2, 5, 9], [1, 2, 6, 9]], "masks": [[-100, -100, -100, 9]] * 2}
    write(Path("a.jsonl"), [group | {"scores": [1, 0], "messages": [episode("L"), episode("R")]}])
    run = rf.read("a.jsonl")
    assert run.rollouts.select("prompt", "prompt_tokens", "reward").collect().rows() == [
        ("Go", 2, 1.0),
        ("Go", 2, 0.0),
    ]
    assert finding(rf.audit(run), "mixed-prompt-group")["status"] == "passed"


def test_atropos_whole_sequences_are_cut():
    rows = rollouts(FAULTS / "atropos-serve-messages")
    assert rows["prompt_key"].n_unique() == rows["prompt"].n_unique() == 8
    assert rows["prompt"].str.contains(r"^What is \d+ \+ \d+\?$").all()
    assert rows["response_chars"].to_list() == rows["response_tokens"].to_list()
