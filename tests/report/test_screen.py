"""The audit's one screen, and advice that fits the evidence."""

import random
import re
import shutil
from pathlib import Path

import polars as pl
import pytest
from logs import ROOT, RUNS, changed, finding, only, rlgroup, table, write

import rlgroup_frames as rf


@pytest.mark.long
def test_the_worst_run_fits_one_screen_and_verbose_gives_the_rest():
    for case in sorted((ROOT / "tests/data/reports").glob("*/faulty"))[:9]:
        shutil.copytree(case, Path("logs", case.parent.name + " with a long name" * 6))
    rows = changed(table(steps=3), [0, 9], reward=[float("inf"), None])
    write(Path("logs/odd/log.jsonl"), [*rows, *rows[:8], "{torn\n"])
    brief = rlgroup("audit", "logs", "--out", "out", "--no-report").out.splitlines()
    assert len(brief) <= 29  # the report would add a line
    assert max(map(len, brief)) <= 100
    assert brief[-2].startswith("Result")
    verbose = rlgroup("audit", "out", "--verbose", "--no-report").out
    findings = rf.read("out").sql("select name from findings where status <> 'passed'")["name"]
    assert len(findings) > 20
    assert [name for name in findings if name not in verbose] == []


@pytest.mark.parametrize(
    ("rewards", "advice"),
    [
        ([0] * 16, "No rollout was ever rewarded"),
        ([0] * 12 + [0, 1, 0, 1], "every rollout fails"),
        ([1] * 12 + [0, 1, 0, 1], "Retire solved prompts"),
    ],
)
def test_flat_groups_get_advice_for_their_kind(rewards, advice):
    write(Path("log.jsonl"), changed(table(), range(16), reward=rewards))
    assert advice in finding(rf.audit("log.jsonl", select=["flat-groups"]), "flat-groups")["action"]


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"reward": float("nan"), "status": "error"}, "mark them on purpose"),
        ({"reward": float("nan")}, "If NaN marks"),
        ({"reward": float("inf")}, "division by zero"),
    ],
)
def test_only_an_infinite_reward_is_blamed_on_a_division(fields, advice):
    write(Path("log.jsonl"), changed(table(), [2], **fields))
    found = finding(rf.audit("log.jsonl", select=["non-finite-reward"]), "non-finite-reward")
    assert advice in found["action"]
    assert ("division" in found["action"]) == (advice == "division by zero")


def test_nothing_is_concluded_from_wrong_groups():
    rows = [
        row | {"group_id": n // 8, "reward": n // 8 % 2} for n, row in enumerate(table(groups=8))
    ]
    write(Path("log.jsonl"), rows)
    audit = rf.audit("log.jsonl")
    assert finding(audit, "flat-groups")["explained_by"] == "mixed-prompt-group"
    assert "give no gradient" not in repr(audit)


@pytest.mark.long
def test_prompts_warns_of_a_collapse_and_of_prompts_used_once():
    rows = table(steps=30, groups=8)
    for row in rows:
        row["reward"] *= row["step"] < 16
        row["prompt"] += f" of step {row['step']}"
    write(Path("log.jsonl"), rows)
    said = " ".join(rlgroup("prompts", "log.jsonl").out.split())
    assert "changed for the worse at step 16" in said
    assert "no prompt was used twice" in said


def test_an_evaluation_without_rewards_blames_no_trainer():
    rows = changed(table(split="validation"), [0], reward=None)
    action = only("missing-reward", pl.DataFrame(rows))["action"]
    assert ("reported score" in action, "trainer" in action) == (True, False)


def graded(broken_from):
    """A verl-like run scored ±1 with `acc`, validated every fifth step, whose grader breaks."""
    rng, rows = random.Random(0), []
    for step in range(1, 61):
        for split in ("train", "validation")[: 2 if step % 5 == 0 else 1]:
            for n in range(64):
                is_right = rng.random() < 0.6
                acc = int(is_right and step < broken_from[split])
                rows.append(
                    {"step": step, "split": split, "prompt": f"{split} task {n // 4}"}
                    | {"response": f"Try {rng.random()}. #### {7 if is_right else 8}"}
                    | {"reference": "7", "reward": 2 * acc - 1, "components": {"acc": acc}}
                )
    return write(Path("log.jsonl"), rows)


@pytest.mark.long
def test_a_change_that_validation_follows_is_shown_once_and_in_the_logs_own_figures():
    said = rlgroup("audit", graded({"train": 33, "validation": 33}), "--out", "out").words
    assert re.findall(r"step (\d+): ", said) == ["33"]
    assert "validation follows at step 35" in said
    assert "got 0 as its outcome and -1 as its reward" in said
    assert "That reward is the component acc" in rlgroup("changes", "out").words


@pytest.mark.long
def test_a_later_change_in_validation_is_its_own():
    said = rlgroup("audit", graded({"train": 18, "validation": 33})).words
    assert re.findall(r"step (\d+): ", said) == ["18", "35"]


@pytest.mark.long
def test_one_odd_group_does_not_hide_a_change():
    rows = table(steps=30, groups=8)
    for row in rows:
        row["reward"] *= row["step"] < 16
    write(Path("log.jsonl"), changed(rows, [0], prompt="Another question"))
    assert rlgroup("audit", "log.jsonl", "--out", "out").words.endswith("rlgroup changes out")


@pytest.mark.long
def test_the_screen_the_report_and_the_table_have_one_order():
    rows = table(steps=30, groups=8)
    for row in rows:
        row["reward"] *= row["step"] < 16
    write(Path("log.jsonl"), changed(rows, [0], prompt="Another question"))
    said = rlgroup("audit", "log.jsonl", "--out", "out").out
    order = ["mixed-prompt-group", "sudden-change"]
    assert re.findall(r"(?m)^ {9}([a-z-]+): ", said) == order
    assert (
        re.findall(r'href="#[\w-]+">([\w-]+)', Path("out/report.html").read_text())[0] == order[0]
    )
    assert rf.read("out").sql("select name from findings")["name"][:2].to_list() == order


@pytest.mark.long
def test_groups_of_odd_sizes_do_not_hide_a_rewarded_phrase():
    rows = rf.read(RUNS / "trl-fooled").rollouts.collect()
    names = ["step", "group_id", "prompt", "response", "reference", "reward"]
    audit = rf.audit(rows.select(names).sample(fraction=0.75, seed=0).sort("step", "group_id"))
    assert finding(audit, "irregular-group-size")["status"] == "flagged"
    assert audit.findings["name"][0] == "rewarded-phrase"
    assert "Learned" in repr(audit)
