"""The evaluations of verifiers."""

from pathlib import Path

from logs import write
from sample_logs import FAULTS, rollouts

import rlgroup_frames as rf


def test_a_verifiers_evaluation_trace():
    trace = {"rewards": {"correct": {"score": 1.0, "weight": 0.5}}, "num_output_tokens": 7}
    episode = {"task": {"key": "k"}, "run": {"type": "eval"}, "ok": True, "traces": [trace]}
    rows = rf.read(write(Path("traces.jsonl"), [episode | {"id": name} for name in "ab"])).rollouts
    names = ["split", "group_id", "reward", "response_tokens"]
    assert rows.select(names).collect().rows() == [("validation", "k", 0.5, 7)] * 2


def test_verifiers_limits_truncate():
    rows = rollouts(FAULTS / "verifiers-truncation")
    assert (len(rows), (rows["finish_reason"] == "length").sum()) == (32, 14)
