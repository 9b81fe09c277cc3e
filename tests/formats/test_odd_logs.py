"""Users' own logs that invite a wrong guess. All of them are synthetic."""

import json
from pathlib import Path

import pytest
from logs import write

import rlgroup_frames as rf

pytestmark = pytest.mark.long


def rollouts(fields=lambda n: {}, without=()):
    """Three groups of four, with a mean reward of 0.5."""
    rows = [
        {"prompt": f"q{n // 4}", "response": f"r{n}", "reward": n % 2} | fields(n)
        for n in range(12)
    ]
    return [{name: value for name, value in row.items() if name not in without} for row in rows]


def read(rows, name="log.jsonl"):
    write(Path("logs", name), rows)
    run = rf.read("logs")
    assert list(run.groups.collect()["n_rollouts"]) == [4, 4, 4]
    found = run.rollouts.collect()
    assert found["reward"].mean() == 0.5
    return found


def places(*names):
    for name in names:
        write(Path("logs", name), rollouts(lambda n, name=name: {"response": f"{name} {n}"}))
    return set(rf.read("logs").rollouts.select("run_id", "step").collect().rows())


def test_a_rollout_that_lists_its_scored_tests_is_one_rollout():
    tests = [{"name": "a", "score": 1}, {"name": "b", "score": 0}]
    found = read(rollouts(lambda n: {"results": tests}))
    assert json.loads(found["extra"][0]) == {"results": tests}


def test_a_nested_step_that_counts_an_episodes_moves_is_no_training_step():
    found = read(rollouts(lambda n: {"info": {"step": [7, 3, 9, 2][n % 4]}}))
    assert found["step"].null_count() == 12


@pytest.mark.parametrize(
    "nested", [{"judge": {"response": "Good."}}, {"tokens": {"completion": 20}}]
)
def test_a_judges_words_and_a_count_are_no_response(nested):
    assert read(rollouts(lambda n: nested, ["response"]))["response"].null_count() == 12


@pytest.mark.parametrize("field", ["text", "full_model_response"])
def test_the_response_of_a_listed_rollout_is_found(field):
    listed = [{field: f"r{n}", "correct": n % 2 == 1} for n in range(4)]
    found = read([{"question": f"q{n}", "answer": "42", "rollouts": listed} for n in range(3)])
    assert set(found["response"]) == {"r0", "r1", "r2", "r3"}
    assert set(found["reference"]) == {"42"}


def test_a_passage_and_the_right_answer_are_no_response():
    found = read(rollouts(lambda n: {"text": f"passage {n // 4}", "answer": "42"}, ["response"]))
    assert found["response"].null_count() == 12


@pytest.mark.parametrize(
    "line",
    [
        {"reward": 0.5, "n": 12},
        {"reward": 0.5, "loss": 0.1},
        {"type": "config", "prompt": "You are helpful."},
        {"type": "summary", "task": "math", "reward": 0.5},
    ],
)
def test_a_summary_line_with_a_reward_or_a_prompt_is_no_rollout(line):
    read([*rollouts(), line])


def test_a_task_of_the_type_summary_is_a_rollout():
    read(rollouts(lambda n: {"type": "summary"}))


def test_lone_rollouts_with_a_field_called_n_are_no_summary():
    write(Path("logs/log.jsonl"), [{"task_id": n, "reward": n % 2, "n": 5} for n in range(12)])
    assert rf.read("logs").rollouts.collect().height == 12


def test_the_best_rollouts_are_not_counted_twice():
    rows = rollouts()
    read([{"samples": rows, "best_samples": rows[1::4], "worst": rows[0]}], "log.json")


def test_lists_under_their_tasks_names_are_groups():
    listed = rollouts(without=["prompt"])
    found = read([{f"task {n}": listed[4 * n : 4 * n + 4] for n in range(3)}], "log.json")
    assert set(found["task_id"]) == {"task 0", "task 1", "task 2"}


def test_a_batch_may_list_each_prompt_once():
    batch = {"prompts": ["a", "b", "c"], "completions": list("aaaabbbbcccc"), "rewards": [0, 1] * 6}
    found = read([batch])
    assert found["prompt"].equals(found["response"])


def test_a_tool_call_that_siblings_share_is_not_part_of_the_prompt():
    def talk(n):
        call = {"type": "tool_use", "id": "t", "name": "ls", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "t", "content": "a.py"}
        said = [f"q{n // 4}", [call], [result], f"r{n}"]
        roles = ["user", "assistant"] * 2
        return {"messages": [{"role": r, "content": c} for r, c in zip(roles, said, strict=True)]}

    assert set(read(rollouts(talk, ["prompt", "response"]))["prompt"]) == {"q0", "q1", "q2"}


def test_a_runs_length_in_its_name_is_no_step():
    found = places("qwen_500steps/1.jsonl", "qwen_500steps/2.jsonl")
    assert found == {("qwen_500steps", 1), ("qwen_500steps", 2)}


def test_a_step_with_its_epochs_number_stays_in_its_run():
    found = places("epoch_1/step_1.jsonl", "epoch_1/step_2.jsonl")
    assert found == {("epoch_1", 1), ("epoch_1", 2)}


def test_numbered_folders_under_steps_are_steps():
    assert places("steps/1/log.jsonl", "steps/2/log.jsonl") == {("logs", 1), ("logs", 2)}
