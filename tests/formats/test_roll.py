"""ROLL's dumps."""

import json
from pathlib import Path

from logs import write
from sample_logs import CHAT, assert_is_the_chat, load, rollouts


def test_roll_keeps_datasets_with_equal_or_missing_ids_apart():
    columns = load("roll/rollout_dump/*")
    columns |= {"id": ["1"] * 8 + [""] * 8, "tag": ["a"] * 4 + ["b"] * 12}
    path = write(Path("rollout_dump_data.step_0.jsonl"), [columns])
    assert rollouts(path)["group_id"].value_counts()["count"].to_list() == [4] * 4


def roll_agentic(*episodes):
    """Each episode's last turn has its data, and the one before has none."""
    columns = {"trajectory_data": [], "messages": []}
    for n, (episode, reward) in enumerate(episodes):
        about = {"tag": "sums", "group_id": 0, "episode_id": episode, "seed": 9, "mode": "val"}
        data = {
            "trajectory_id": f"t{n}",
            "env_info": about,
            "reward_info": {"episode_reward": reward},
        }
        columns["trajectory_data"] += [None, json.dumps(data)]
        columns["messages"] += [None, json.dumps([CHAT])]
    size = 2 * len(episodes)
    columns |= {"exp_name": ["exp"] * size, "global_step": [3] * size}
    return write(Path("rollout_dump_data.step_3.jsonl"), [columns])


def test_roll_agentic_dumps():
    assert_is_the_chat(roll_agentic((0, 1)))
    rows = rollouts(roll_agentic((0, 1), (0, 0), (1, 0.5)))
    assert rows.select("split", "step", "group_id", "reward").rows() == [
        ("validation", 3, "sums_0_0_9", 1),
        ("validation", 3, "sums_0_0_9", 0),
        ("validation", 3, "sums_0_1_9", 0.5),
    ]
