"""Grading stored rollouts with another grader."""

import gzip
import json
import re
from pathlib import Path

import oracle
import polars as pl
import pytest
from logs import RUNS, SAMPLES, first_is_quick, rlgroup, table, write
from stores import snapshot

import rlgroup_frames as rf
from rlgroup_frames._rescoring.graders import _read_grade

STRICT = r"""
import re

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    print("grading")
    boxes = re.findall(r"\\boxed\{(\d+)\}", solution_str)
    right = float(boxes[-1:] == [ground_truth])
    return {"score": right, "exact": right, "pred": "".join(boxes[-1:])}
"""


@pytest.mark.long
def test_a_strict_grader_gives_the_plain_python_rewards_and_advantages():
    log = RUNS / "small-policy/fooled-judge/rollouts.jsonl.gz"
    rf.audit(log, out="old", report=False)
    before = snapshot("old")
    Path("strict.py").write_text(STRICT)
    result = rlgroup(
        "rescore", "old", "--with", "strict.py:compute_score", "--out", "new", "--json"
    )
    rows = [json.loads(line) for line in gzip.decompress(log.read_bytes()).splitlines()]
    for row in rows:
        row["new"] = float(re.findall(r"\\boxed\{(\d+)\}", row["output"])[-1:] == [row["gts"]])
    for members in oracle.bucket(rows, lambda _, row: (row["step"], row["input"])).values():
        for field in ("new", "score"):
            for row, value in zip(members, oracle.grpo([m[field] for m in members]), strict=True):
                row[f"{field} advantage"] = value
    found = pl.read_parquet("new/rescored.parquet").sort("source_line")
    names = {
        "reward": "new",
        "old_reward": "score",
        "advantage": "new advantage",
        "old_advantage": "score advantage",
    }
    for column, field in names.items():
        assert found[column].to_list() == pytest.approx([row[field] for row in rows])
    changed = {source["data_source"]: source["n_changed"] for source in json.loads(result.out)}
    assert changed == {
        source: sum(row["new"] != row["score"] for row in rows if row["data_source"] == source)
        for source in ("add", "mul", "sub")
    }
    assert (result.err, snapshot("old")) == ("", before)
    for command in (["audit"], ["show"], ["whatif"], ["prompts"], ["compare", "old"]):
        assert rlgroup(*command, "new").status == 0
    assert "rescored rollouts" in rlgroup("audit", log, "--out", "new").err


def troubled(response, reference):
    import os
    import time

    if response.endswith(".0.0"):
        raise KeyError("no such task")
    if response.endswith(".0.1"):
        time.sleep(60)
    if response.endswith(".0.2"):
        os._exit(3)
    return {"3": "high", "4": float("nan"), "5": None}.get(
        response[-1] if ".1." in response else "", 0.25
    )


@pytest.mark.long
def test_a_failing_call_costs_only_its_rollout():
    rows = table(1, 2)
    rows[4:7] = [row | {"response": f"x.1.{n}"} for n, row in zip("345", rows[4:7], strict=True)]
    rows[7]["response"] = "fine"
    found = rf.rescore(write(Path("a.jsonl"), rows), troubled, timeout=1).rescored.collect()
    assert found["reward"].to_list() == [None, None, None, 0.25, None, None, None, 0.25]
    causes = ["KeyError", "within 1 s", "died", "'high'", "nan", "None"]
    assert all(
        cause in error for cause, error in zip(causes, found["error"].drop_nulls(), strict=True)
    )


@pytest.mark.long
@pytest.mark.parametrize("conversational", [False, True])
def test_a_trl_reward_function_and_no_old_component_remains(conversational):
    def last_number(completions, answer, **kwargs):
        texts = [c[0]["content"] if conversational else c.strip() for c in completions]
        return [re.findall(r"\d+", text)[-1:] == [a] for text, a in zip(texts, answer, strict=True)]

    new = rf.rescore(RUNS / "trl-fooled", last_number)
    logged = pl.read_parquet(RUNS / "trl-fooled/completions")
    expected = [
        re.findall(r"\d+", text)[-1:] == [a]
        for text, a in logged.select(
            pl.col("completion").list.first().struct["content"], "answer"
        ).rows()
    ]
    rollouts = new.rollouts.collect()
    assert rollouts["reward"].to_list() == expected[: len(rollouts)]
    assert (rollouts["components"].count(), rollouts["logged_advantage"].count()) == (0, 0)
    assert new.advantages.collect()["estimator"].unique().to_list() == ["trl/grpo"]


@pytest.mark.long
def test_the_groups_of_an_event_log_stay():
    old = rf.read(SAMPLES / "agent_lightning")
    new = rf.rescore(old, lambda response, reference: {"length": len(response or ""), "bonus": 1})
    key = ["run_id", "split", "step", "group_id", "n_rollouts"]
    assert new.groups.select(key).collect().equals(old.groups.select(key).collect())
    assert (
        new.rollouts.select(pl.col("reward") == pl.col("response").str.len_chars().fill_null(0) + 1)
        .collect()
        .to_series()
        .all()
    )


@pytest.mark.long
def test_math_verify():
    rows = [
        {"prompt": "p", "response": rf"\boxed{{{a}}}", "gts": r"\frac{\sqrt{4}}{4}", "reward": 0}
        for a in (0.5, 2)
    ]
    assert rf.rescore(pl.DataFrame(rows), "math-verify", workers=1).rollouts.collect()[
        "reward"
    ].to_list() == [1, 0]


@pytest.mark.parametrize(
    "case",
    first_is_quick(
        [
            ("none.py:f", "No such file"),
            ("a.py:g", "no attribute 'g'"),
            ("a.py:f", "must take"),
            ("a.py", "FILE.py:FUNCTION"),
        ]
    ),
)
def test_a_grader_that_cannot_be_used_is_named(case):
    grader, cause = case
    Path("a.py").write_text("def f(): return 1")
    result = rlgroup("rescore", write(Path("a.jsonl"), table()), "--with", grader, "--out", "new")
    assert (result.status, cause in result.err, Path("new").exists()) == (2, True, False)


@pytest.mark.parametrize("truth", first_is_quick([7, [7, 8], {"n": 7}, "7", '{"n": 7']))
def test_a_grader_gets_the_reference_as_it_was_logged(tmp_path, truth):
    rows = [{"input": "q", "output": "a", "gts": truth, "score": 0.0, "step": 1}]
    run = rf.read(write(tmp_path / "1.jsonl", rows))
    again = rf.rescore(run, lambda _, given: float(given == truth), workers=1)
    assert again.rollouts.collect()["reward"].to_list() == [1.0]


@pytest.mark.parametrize(
    ("result", "fault"),
    [
        ({"style": 0.5, "reason": "fine"}, "no `score` or `reward`, .* 'reason' is not a finite"),
        ({}, "no `score` or `reward`, .* it is empty"),
        ({"score": "high", "style": 1}, "`score` is not a finite number"),
        ("0.5", "no finite number: '0.5'"),
    ],
)
def test_a_result_that_is_no_grade_says_what_is_wrong(result, fault):
    grade = _read_grade(result)
    assert grade.reward is None
    assert re.search(fault, grade.error)
