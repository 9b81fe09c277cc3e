"""Harbor's jobs."""

import json

from logs import rlgroup, write
from sample_logs import assert_is_the_chat, load, rollouts, save


def trial(n, **fields):
    name = f"sum__T00000{n}"
    save(f"job/{name}/config.json", {"trial_name": name})
    result = load("harbor/jobs/job-1/*/result.json") | {"trial_name": name} | fields
    return save(f"job/{name}/result.json", result).parent


def atif(path, *steps, **fields):
    return save(path, {"schema_version": "ATIF-v1.8", "steps": steps} | fields)


def test_harbor_groups_by_agent_and_takes_a_reward_of_any_name():
    other = {"name": "toy-agent", "model_info": {"name": "other"}}
    late = {"exception_type": "AgentTimeoutError"}
    folder = trial(0, verifier_result={"rewards": {"passed": 1}})
    write(folder / "artifacts/data.jsonl", [{"prompt": "p", "response": "r", "reward": 5}])
    trial(1, verifier_result={"rewards": {"style": 1, "reward": 0.5}}, exception_info=late)
    write(trial(2, agent_info=other) / "agent/trajectory.json", ['{"steps": ['])
    save("job/result.json", {"n_total_trials": 3, "stats": {}, "trial_results": []})
    rows = rollouts("job")
    assert rows.select("reward", "status").rows() == [(1, "ok"), (0.5, "ok"), (0, "ok")]
    assert rows["group_id"].rle_id().to_list() == [0, 0, 1]
    assert "cut off" in json.loads(rows["extra"][2])["trajectory_error"]


def test_harbor_joins_stages_and_continued_trajectories():
    folder = trial(0, step_results=[{"step_name": "one"}, {"step_name": "two"}]) / "steps"
    asked = {"source": "user", "message": "Add."}
    call = {"tool_call_id": "c1", "function_name": "add", "arguments": {"a": 1}}
    acted = {
        "source": "agent",
        "tool_calls": [call],
        "observation": {"results": [{"content": "2"}]},
    }
    path = atif(folder / "one/agent/trajectory.json", asked, continued_trajectory_ref="next.json")
    atif(folder / "one/agent/next.json", asked | {"is_copied_context": True}, acted)
    atif(folder / "two/agent/trajectory.json", {"source": "agent", "message": "It is 2."})
    assert_is_the_chat("job")
    assert "has no reward; give its Harbor job's folder" in rlgroup("audit", path).words
