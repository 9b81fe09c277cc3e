"""The tables of Weights & Biases."""

import json
from pathlib import Path

import pytest
from logs import finding, flagged, write
from sample_logs import CALLS, CHAT, assert_is_the_chat, pairs, prompts, rollouts

import rlgroup_frames as rf


def table(counter, columns, rows, key="completions"):
    path = Path(f"wandb/run-1-abc/files/media/table/{key}_{counter}_{counter * 11:020x}.table.json")
    return write(path, [{"columns": columns, "data": rows}])


def trl_table(counter, step, rows):
    columns = ["step", "prompt", "completion", "Right", "advantage"]
    return table(counter, columns, [[step, *row] for row in rows])


def test_evaluations_among_wandb_tables_are_set_apart():
    # The counter passes 9, and step 3 logs the buffer again without having generated.
    for counter, call in enumerate([(0, pairs("w")), *CALLS, (3, pairs(*"xyz"))], 7):
        trl_table(counter, *call)
    run = rf.read("wandb")
    assert (prompts(run, "train"), prompts(run, "validation")) == ("aabbccddeeff", "wwxxxxyyzz")


@pytest.mark.long
def test_one_row_per_prompt_is_a_sample_and_no_fault():
    for step in range(1, 4):
        rows = pairs(*(f"{step}{letter}" for letter in "abcd"))
        trl_table(step, step, [rows[0], rows[3], rows[4], rows[7]])
    audit = rf.audit("wandb")
    assert rf.read("wandb").groups.collect()["n_rollouts"].to_list() == [1] * 12
    assert flagged(audit) == {}
    assert finding(audit, "flat-groups")["status"] == "skipped"


@pytest.mark.long
def test_tables_that_repeat_all_earlier_rows_count_once_as_they_arrive():
    rows = [[step, f"text {step}", 1.0] for step in (1, 2, 3)]
    for n in (1, 2, 3):
        table(n, ["global_step", "text", "reward"], rows[:n], "train/generated_samples")
        audit = rf.audit("wandb", out="store", report=False)
        assert rf.read("store").rollouts.collect()["step"].to_list() == [1, 2, 3][:n]
    assert flagged(audit) == {}


def test_home_made_wandb_tables_are_one_run_and_the_counter_is_no_step():
    for counter in (17, 23):
        table(counter, ["prompt", "response", "reward"], [["q", f"a{counter}", 1]], "rollouts")
    summary = {"reward": 0.5, "completions": {"_type": "table-file"}}
    write(Path("wandb/run-1-abc/files/wandb-summary.json"), [summary])
    rows = rf.read("wandb").rollouts.select("run_id", "step").collect().rows()
    assert rows == [("run-1-abc", None)] * 2


def test_conversations_saved_as_json_text_are_messages():
    trl_table(1, 1, [[json.dumps(CHAT[:1]), json.dumps(CHAT[1:]), 1.0, 0.0]])
    assert_is_the_chat("wandb")


@pytest.mark.long
def test_json_that_answers_a_plain_prompt_stays_text():
    trl_table(1, 1, [["Write a chat.", json.dumps(CHAT), 1.0, 0.0]])
    assert rollouts("wandb")["response"].to_list() == [json.dumps(CHAT)]
