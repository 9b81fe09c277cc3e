"""What the tests of formats share. All their logs are synthetic."""

import json
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
from logs import ROOT, flagged, write

import rlgroup_frames as rf

MORE = ROOT / "tests/data/more-samples"
FAULTS = ROOT / "tests/data/faults/trainers"
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
CHAT = [
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "2"},
    {"role": "assistant", "content": "It is 2."},
]
# (1 − ½) / (√½ + 1e-4): the advantage of the better rollout of a pair.
WINS = 0.70700679
# The checks that a misread log would trigger.
OF_THE_LOG = {
    *("advantage-mismatch", "summary-mismatch", "missing-steps", "irregular-group-size"),
    *("mixed-prompt-group", "unreadable-lines", "replayed-prompts", "split-leakage"),
}


def only_quick(cases, quick):
    """Values for `parametrize`. Those that are not in `quick` run in `make test-long`."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.long) for case in cases]


def load(pattern):
    return json.loads(min(MORE.glob(pattern)).read_text(encoding="utf-8"))


def save(path, document):
    return write(Path(path), [json.dumps(document, indent=2)])


def rollouts(path, **settings):
    run = rf.read(path, **settings)
    assert run.rejects.collect().is_empty()
    return run.rollouts.collect()


def stored(path):
    """The rollouts after one more audit into the same store."""
    rf.audit(path, out="store", report=False, select=["non-finite-reward"])
    return rollouts("store")


def assert_is_the_chat(path):
    run = rf.read(path)
    assert run.messages.collect()["role"].to_list() == ["user", "assistant", "tool", "assistant"]
    assert run.tool_calls.collect().select("tool", "result").rows() == [("add", "2")]


def sizes(rows):
    return Counter(rows.group_by("split", "step", "group_id").len()["len"])


def pairs(*prompts):
    """Two rollouts for each prompt: its text, completion, reward and advantage."""
    return [row for p in prompts for row in ([p, f"{p}!", 1.0, WINS], [p, f"{p}?", 0.0, -WINS])]


def prompts(run, split):
    rows = run.rollouts.filter(split=split).sort("step", maintain_order=True).collect()
    return "".join(rows["prompt"])


@cache
def audited(name):
    return rf.audit(FAULTS / name)


def alarms(audit):
    return {name for name, severity in flagged(audit).items() if severity != "info"}


def notes(audit):
    return " ".join(note for run in json.loads(audit.to_json())["runs"] for note in run["caveats"])


# An evaluation of x at step 1 and of x, y and z at step 2, and then the closing call.
CALLS = [
    *[(1, pairs(*"abc")), (1, pairs(*"bcx"))],
    *[(2, pairs(*"def")), (2, pairs(*"xyz")), (2, pairs(*"xyz"))],
]
