"""AReaL's dumps."""

from pathlib import Path

import pytest
from logs import read_lines, write
from sample_logs import MORE, stored


@pytest.mark.long
def test_areal_prompts_are_cut_again_and_a_restart_makes_a_new_group():
    row, asked = (
        read_lines(MORE / "areal/trial0/rollout/0/0.jsonl")[0],
        "Add.<|im_start|>assistant\n",
    )
    group = [
        row | {"sample_idx": n, "prompt": asked + start, "completion": " 2<|im_end|>"}
        for n, start in enumerate(["It is", "It makes"])
    ]
    path = write(Path("trial/eval-rollout/5/0.jsonl"), group)
    assert len(stored("trial")) == 2
    write(path, group, "a")
    rows = stored("trial")
    assert rows["group_id"].to_list() == ["0", "0", "0.2", "0.2"]
    assert rows["response"].to_list() == ["It is 2", "It makes 2"] * 2
    same = rows.select("run_id", "split", "step", "prompt", "policy_version").unique()
    assert same.rows() == [("trial", "validation", 5, asked, None)]
