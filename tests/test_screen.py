"""The audit's one screen, and advice that fits the evidence."""

import shutil
from pathlib import Path

import polars as pl
import pytest
from logs import ROOT, changed, finding, only, rlgroup, table, write

import rlgroup_frames as rf


def test_the_worst_run_fits_one_screen_and_verbose_gives_the_rest():
    for case in sorted((ROOT / "tests/data/reports").glob("*/faulty"))[:7]:
        shutil.copytree(case, Path("logs", case.parent.name + " with a long name" * 6))
    rows = changed(table(steps=3), [0, 9], reward=[float("inf"), None])
    write(Path("logs/odd/log.jsonl"), [*rows, *rows[:8], "{torn\n"])
    brief = rlgroup("audit", "logs", "--out", "out", "--no-report").out.splitlines()
    assert len(brief) <= 39  # the report would add a line
    assert max(map(len, brief)) <= 100
    assert sum(line.startswith("Skipped") for line in brief) == 1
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
    assert "bought no gradient" not in repr(audit)


def test_prompts_warns_of_a_collapse_and_of_prompts_drawn_once():
    rows = table(steps=30, groups=8)
    for row in rows:
        row["reward"] *= row["step"] < 16
        row["prompt"] += f" of step {row['step']}"
    write(Path("log.jsonl"), rows)
    said = " ".join(rlgroup("prompts", "log.jsonl").out.split())
    assert "changed for the worse at step 16" in said
    assert "no prompt was drawn twice" in said


def test_an_evaluation_without_rewards_blames_no_trainer():
    rows = changed(table(split="validation"), [0], reward=None)
    action = only("missing-reward", pl.DataFrame(rows))["action"]
    assert ("reported score" in action, "trainer" in action) == (True, False)
