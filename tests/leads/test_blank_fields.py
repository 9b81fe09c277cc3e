"""A blank field warns only if it points to the harness, and not if the policy's code failed."""

import random
import re

import polars as pl
import pytest
from calibration import alarms
from logs import first_is_quick

import rlgroup_frames as rf

CRASHES = ["Traceback (most recent call last):\nKeyError: 0", "SyntaxError: invalid syntax"]
KILLED = "Killed: time limit"


def code_run(fields):
    """Synthetic programs that pass, fail or crash. `fields(error, rng)` adds to each row."""
    rng, rows = random.Random(0), []
    for n in range(960):
        passes = rng.random() < 0.5
        error = rng.choice([*CRASHES, KILLED]) if not passes and rng.random() < 0.4 else ""
        rows.append(
            {"step": n // 48, "task_id": f"t{n // 6}", "prompt": f"Write function {n // 6}."}
            | {"response": f"def f(x):\n    return x + {rng.randrange(999)}"}
            | {"reward": float(passes)}
            | fields(error, rng)
        )
    return pl.DataFrame(rows, infer_schema_length=None)


def sometimes(usual, instead):
    return lambda _, rng: instead if rng.random() < 0.18 else usual


HEALTHY = {
    "stdout": lambda error, _: {"stdout": "" if error else "done", "stderr": error},
    "error": lambda error, _: {"error": error or None},
    "run time": lambda error, rng: {"runtime_ms": None if error else rng.uniform(5, 90)},
    "answer": lambda error, rng: {"extracted": None if error else str(rng.randrange(999))},
}
FAULTY = {
    "`error` is filled in": sometimes({"error": None}, {"error": "judge unreachable", "reward": 0}),
    "`stderr` is filled in": sometimes({"stderr": ""}, {"stderr": "no space left", "reward": 0}),
    "`judge_reply` is missing": sometimes({"judge_reply": "ok"}, {"judge_reply": "", "reward": 0}),
    "`test_log` is missing": sometimes({"test_log": "ran"}, {"test_log": "", "reward": 1}),
}


@pytest.mark.parametrize("name", first_is_quick(HEALTHY))
def test_what_a_crashed_program_leaves_blank_raises_no_alarm(name):
    audit = rf.audit(code_run(HEALTHY[name]))
    assert not alarms(audit)
    assert not audit.leads["message"].str.contains("\n").any()


@pytest.mark.parametrize("says", first_is_quick(FAULTY))
def test_a_blank_that_points_to_the_harness_warns(says):
    first = rf.audit(code_run(FAULTY[says])).leads.row(0, named=True)
    assert first["severity"] == "warning"
    assert says in first["message"]


def test_a_share_that_is_seen_together_is_among_the_leads_own_rollouts():
    def fields(error, _):
        causes = {"killed": error == KILLED, "compiled": "Syntax" not in error}
        return {"stdout": "" if error else "done"} | causes

    rows = code_run(fields)
    message = rf.audit(rows).leads["message"][0]
    assert message.startswith("When `stdout` is missing")
    (percent,) = re.findall(r"`killed` is true \((\d+)% of them\)", message)
    assert int(percent) == round(100 * rows.filter(stdout="")["killed"].mean())
