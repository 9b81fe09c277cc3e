"""tau2-bench's results."""

import pytest
from sample_logs import CHAT, assert_is_the_chat, load, rollouts, save


def tau2(path, *simulations):
    results = load("tau2-bench/single/results.json")
    first = results["simulations"][0]
    own = [first | {"id": f"{path}{n}"} | one for n, one in enumerate(simulations)]
    return save(path, results | {"simulations": own})


@pytest.mark.long
def test_tau2_rewards_and_runs_in_one_folder():
    broken = {"termination_reason": "infrastructure_error", "reward_info": {"reward": 0.0}}
    tau2("data/simulations/a.json", broken, {"reward_info": {"reward": 0.9999999}})
    tau2("data/simulations/b.json", {"reward_info": {"reward": 0.0}})
    assert rollouts("data").select("run_id", "split", "reward", "status").rows() == [
        ("a", "validation", None, "error"),
        ("a", "validation", 1, "ok"),
        ("b", "validation", 0, "ok"),
    ]


def test_tau2_messages_and_ticks():
    calls = [{"id": "c1", "name": "add", "arguments": {"a": 1}, "requestor": "assistant"}]
    result = {"id": "c1", "role": "tool", "content": "2", "requestor": "assistant", "error": False}
    messages = [CHAT[0], CHAT[1] | {"tool_calls": calls}, result, CHAT[3]]
    assert_is_the_chat(tau2("text/results.json", {"messages": messages}))
    ticks = [{"user_chunk": {"content": said}} for said in ("Ad", "d.")]
    ticks += [{"agent_tool_calls": calls, "agent_tool_results": [result]}]
    ticks += [{"agent_chunk": {"content": said}} for said in ("It is", " 2.")]
    assert_is_the_chat(tau2("voice/results.json", {"messages": None, "ticks": ticks}))


@pytest.mark.long
def test_a_tau2_simulation_may_leave_out_its_empty_fields():
    simulation = load("tau2-bench/folder/simulations/*")
    del simulation["reward_info"], simulation["agent_cost"], simulation["ticks"]
    save("run/simulations/1.json", simulation)
    assert rollouts("run").select("run_id", "task_id", "reward").rows() == [("run", "0", None)]


@pytest.mark.long
def test_a_tau2_index_without_its_folder_still_gives_the_rewards():
    save("results.json", load("tau2-bench/folder/results.json"))
    assert rollouts("results.json")["reward"].mean() == pytest.approx(5 / 11)
