"""Synthetic logs whose group and reward components go by names that no list holds."""

import json
from pathlib import Path

from logs import with_advantages, write

import rlgroup_frames as rf


def read(rows):
    return rf.read(write(Path("logs", "log.jsonl"), rows).parent)


def repr_of(run):
    return " ".join(repr(run).split())


def tickets():
    """Groups of four under an id that no usual name describes, graded on nested criteria."""
    return [
        {"iter": n // 16, "ticket_id": f"cs-{n // 4}", "reply": f"I say {n}", "reward": n % 3}
        | {"judge": {"model": "j", "scores": {"tone": n % 2, "help": n % 3 - n % 2}}}
        for n in range(64)
    ]


def test_an_unknown_id_is_the_group_if_the_advantages_prove_it():
    rows = with_advantages(tickets(), key=lambda _, row: row["ticket_id"])
    assert read(rows).groups.collect()["n_rollouts"].to_list() == [4] * 16


def test_an_unknown_id_and_nested_criteria_are_suggested():
    said = repr_of(read(tickets()))
    assert "--column task_id=ticket_id" in said
    assert "--column components=judge.scores" in said
    run = rf.read("logs", columns={"task_id": "ticket_id", "components": "judge.scores"})
    last = run.rollouts.collect().row(-1, named=True)
    assert json.loads(last["components"]) == {"tone": 1, "help": -1}
    assert json.loads(last["extra"]) == {"judge": {"model": "j", "scores": {}}}


def test_a_log_with_nothing_to_group_by_says_so():
    rows = [{"iter": row["iter"], "reply": row["reply"], "reward": 1} for row in tickets()]
    assert "no siblings are compared" in repr_of(read(rows))


def test_a_source_is_suggested_in_a_log_that_looks_like_verls():
    rows = [
        {"step": n // 16, "input": f"q{n // 4}", "output": f"I say {n}", "score": n % 3}
        | {"dataset": ("math", "advice")[n // 4 % 2]}
        for n in range(64)
    ]
    said = repr_of(read(rows))
    assert "verl" in said
    assert "--column data_source=dataset" in said
