"""NeMo Gym's rollouts."""

from pathlib import Path

import pytest
from logs import write
from sample_logs import FAULTS, rollouts, sizes

import rlgroup_frames as rf


def test_nemo_gym_groups_by_task_index():
    answer = {
        "output": [
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "4"}],
            }
        ]
    }
    row = {
        "responses_create_params": {"input": [{"role": "user", "content": "2+2"}]},
        "response": answer,
    }
    write(Path("gym.jsonl"), [row | {"_ng_task_index": n // 2, "reward": n % 2} for n in range(4)])
    rows = (
        rf.read("gym.jsonl").rollouts.select("group_id", "prompt", "response", "reward").collect()
    )
    assert rows.rows() == [(str(n // 2), "2+2", "4", n % 2) for n in range(4)]


def test_nemo_gym_failures_masks_and_components():
    row = {
        "responses_create_params": {"input": "q"},
        "response": {"output": []},
        "_ng_task_index": 0,
    }
    parts = {"reward": 1.0, "reward_components": {"correctness": 1.0}}
    write(Path("gym/out.jsonl"), [row | parts, row | {"reward": 0.0, "mask_sample": True}])
    failure = {"_ng_failure_class": "agent_request_failed", "_ng_task_index": 0}
    write(Path("gym/out_failures.jsonl"), [failure, row | failure | {"reward": 0.0}])
    run = rf.read("gym")
    rows = run.rollouts.select("reward", "masked", "components").collect().rows()
    assert rows == [(1.0, None, '{"correctness":1.0}'), (None, True, None)]
    assert run.rejects.collect().is_empty()


@pytest.mark.long
def test_nemo_gym_masked_rows_are_no_measurement():
    rows = rollouts(FAULTS / "nemo-gym-masked")
    assert rows["reward"].mean() == pytest.approx(0.611, abs=5e-4)
    assert rows.filter("masked")["status"].to_list() == ["error"] * 6


@pytest.mark.long
def test_nemo_gym_collections_stay_apart():
    rows = rollouts(FAULTS / "nemo-gym-two-files")
    assert (sizes(rows), rows["task_id"].n_unique()) == ({4: 12}, 12)
