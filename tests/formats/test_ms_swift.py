"""ms-swift's `completions.jsonl`."""

from pathlib import Path

import pytest
from logs import finding, read_lines, write
from sample_logs import CALLS, FAULTS, MORE, alarms, audited, pairs, prompts, rollouts, stored

import rlgroup_frames as rf


@pytest.mark.long
def test_ms_swift_fills_references_and_messages():
    run = rf.read(MORE / "ms-swift/v0-run")
    assert run.rollouts.collect()["reference"][0] == "69"
    assert run.sql("select outcome from runs").item() == "MathAccuracy"
    messages = run.messages.collect()
    assert messages["role"].to_list() == ["user", "assistant"] * 48
    assert messages["text"][:2].to_list() == ["What is 13 + 56?", "It is 83.."]


def line(step, rows, **more):
    columns = zip(
        ("prompt", "completion", "Right", "advantages"), zip(*rows, strict=True), strict=True
    )
    return {"step": [str(step)] * len(rows)} | dict(columns) | more


def test_ms_swift_evaluations_are_set_apart_also_as_the_log_grows():
    write(Path("run/completions.jsonl"), [line(*call) for call in CALLS[:3]])
    stored("run")
    write(Path("run/completions.jsonl"), [line(*call) for call in CALLS[3:]], "a")
    stored("run")
    for run in map(rf.read, ["store", "run"]):
        assert (prompts(run, "train"), prompts(run, "validation")) == ("aabbccddeeff", "xxxxyyzz")


@pytest.mark.long
def test_an_ms_swift_evaluation_between_logging_steps_is_found_in_the_trainer_state():
    write(Path("run/completions.jsonl"), [line(5, pairs(*"abc")), line(7, pairs(*"efx"))])
    history = [
        {"step": 5, "reward": 0.5},
        {"step": 7, "eval_runtime": 2, "eval_samples_per_second": 0.5},
    ]
    write(Path("run/checkpoint-7/trainer_state.json"), [{"log_history": history}])
    run = rf.read("run")
    assert (prompts(run, "train"), prompts(run, "validation")) == ("aabbcceeff", "xx")


@pytest.mark.long
def test_ms_swift_side_columns_are_no_rewards_and_a_ragged_line_is_rejected():
    good = line(1, pairs("a"), entropy=[0.3, 0.1], num_turns=[2, 1], solution=[7, 7])
    run = rf.read(write(Path("completions.jsonl"), [good, line(2, pairs("b"), Format=[1.0])]))
    rows = run.rollouts.select("reward", "n_turns", "reference").collect().rows()
    assert rows == [(1.0, 2, "7"), (0.0, 1, "7")]
    assert run.rejects.select("source_line", "reason").collect().rows() == [
        (2, "Format does not have one value for each row of the batch")
    ]


@pytest.mark.long
def test_a_column_of_ms_swift_can_be_named_as_the_reward():
    rows = rf.read(MORE / "ms-swift/v0-run", columns={"reward": "MathAccuracy"}).rollouts.collect()
    assert (len(rows), rows["reward"].sum()) == (48, 19)


@pytest.mark.long
def test_ms_swift_with_two_rewards_is_replayed_and_quiet():
    audit = audited("ms-swift-two-rewards")
    lines = read_lines(FAULTS / "ms-swift-two-rewards/completions.jsonl")
    totals = [
        a + b for line in lines for a, b in zip(line["MathAccuracy"], line["Format"], strict=True)
    ]
    assert rollouts(FAULTS / "ms-swift-two-rewards")["reward"].to_list() == totals
    assert finding(audit, "advantage-mismatch")["status"] == "passed"
    assert alarms(audit) == set()
