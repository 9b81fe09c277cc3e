"""rLLM's episodes."""

import pytest
from sample_logs import CHAT, assert_is_the_chat, load, rollouts, save


def test_rllm_has_a_rollout_per_trajectory_and_a_group_per_agent():
    episode = load("rllm/exp/episodes/*/episode_*")
    for n in range(2):
        turn = {"observation": f"Judge answer {n}", "model_response": "Good", "reward": n}
        agents = [*episode["trajectories"], {"name": "judge", "reward": None, "steps": [turn]}]
        both = episode | {"episode_id": f"t:{n}", "trajectories": agents}
        save(f"exp/episodes/val_step_1_epoch_0/episode_{n}.json", both)
    rows = rollouts("exp")
    assert rows.select("split", "group_id", "reward").rows() == [
        ("validation", "t:solver", 1.25),
        ("validation", "t:judge", 0),
        ("validation", "t:solver", 1.25),
        ("validation", "t:judge", 1),
    ]
    assert rows["prompt_key"].n_unique() == 2


@pytest.mark.long
def test_unnamed_rllm_trajectories_group_by_place_and_equal_episodes_are_no_copies():
    episode = load("rllm/exp/episodes/*/episode_*")
    unnamed = episode["trajectories"][0] | {"name": "default_traj_name"}
    for n in range(3):
        save(f"exp/{n}.json", episode | {"episode_id": f"t:{n}", "trajectories": [unnamed] * 2})
    assert rollouts("exp")["group_id"].value_counts()["count"].to_list() == [3, 3]


def test_rllm_turns_that_repeat_the_history_count_once():
    agent = {"name": "a", "reward": 1, "steps": [{"chat_completions": CHAT[:n]} for n in (2, 4)]}
    save("episode.json", load("rllm/exp/episodes/*/episode_*") | {"trajectories": [agent]})
    assert_is_the_chat("episode.json")
