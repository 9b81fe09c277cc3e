"""Small synthetic logs, and ways to run the product on them."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import oracle
import pytest

import rlgroup_frames as rf
from rlgroup_frames import _cli

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "tests/data/samples"
RUNS = ROOT / "notebooks/data"
SNAPSHOT = (ROOT / "tests/data/surface.txt").read_text().splitlines()
TABLES = ["rollouts", "requests", "triplets", "rejects", "groups", "advantages", "steps", "prompts"]
PATTERNS = [[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 1], [0, 1, 0, 1]]


def write(path, rows, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode, encoding="utf-8") as file:
        file.writelines(row if isinstance(row, str) else json.dumps(row) + "\n" for row in rows)
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def table(steps=1, groups=4, **fields):
    """Healthy groups of four. Row n of group g in step s is at 4 × (groups × (s − 1) + g) + n."""
    return [
        {
            "step": step,
            "group_id": f"g{g}",
            "prompt": f"secret question {step}.{g}",
            "response": f"secret answer {step}.{g}.{n}",
            "reward": float(reward),
            **fields,
        }
        for step in range(1, steps + 1)
        for g in range(groups)
        for n, reward in enumerate(PATTERNS[g % 4])
    ]


def changed(rows, places, **fields):
    """Set fields on some rows. A list gives each of them its own value."""
    for n, place in enumerate(places):
        rows[place] |= {k: v[n] if isinstance(v, list) else v for k, v in fields.items()}
    return rows


def with_advantages(rows, estimator=oracle.grpo, key=lambda n, row: (row["step"], row["group_id"])):
    """Log what a trainer that groups by `key` would compute."""
    for members in oracle.bucket(rows, key).values():
        for row, value in zip(members, estimator([m["reward"] for m in members]), strict=True):
            row["advantage"] = value
    return rows


def verl(step, groups=4):
    return [
        {
            "input": r["prompt"] + f" of {step}",
            "output": r["response"],
            "score": r["reward"],
            "step": step,
        }
        for r in table(1, groups)
    ]


def nemo(prompt, reward, gap=0.0, history=0):
    """One NeMo RL row with three sampled tokens, and `history` prompt tokens in the loss."""
    padding = [0.0] * len(prompt)
    fields = {
        "content": ["secret question", "secret answer", ""],
        "rewards": reward,
        "token_ids": [*prompt, 7, 8, 9],
        "token_loss_mask": [0, *[1] * history, *[0] * (len(prompt) - history - 1), 1, 1, 1],
        "generation_logprobs": [*padding, -1.0, -1.0, -1.0],
        "prev_logprobs": [*padding, *[-1.0 + gap] * 3],
    }
    return {name: [value] for name, value in fields.items()}


def call(prompt, response=(9,), rollout="r", usage=None, **data):
    body = {"prompt_token_ids": prompt, "choices": [{"token_ids": list(response)}]}
    body["usage"] = {"completion_tokens": usage}
    data = {"response": body, "status": "ok", "http_status": 200, **data}
    return {"event_type": "model_request", "rollout_id": rollout, "attempt_id": "0", "data": data}


def reward(value, rollout="r"):
    return {
        "event_type": "reward",
        "rollout_id": rollout,
        "attempt_id": "0",
        "data": {"value": value},
    }


def as_json(audit):
    return json.loads(audit.to_json())


def finding(audit, name):
    return audit.findings.filter(name=name).row(0, named=True)


def only(name, source, **settings):
    """The finding of an audit that runs no other check."""
    return finding(rf.audit(source, select=[name], **settings), name)


def flagged(audit):
    return dict(audit.findings.filter(status="flagged").select("name", "severity").iter_rows())


def rlgroup(*arguments):
    """The command, run in this process."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
    with (
        mock.patch.object(sys, "argv", ["rlgroup", *map(str, arguments)]),
        mock.patch.object(signal, "signal"),
        mock.patch.object(_cli, "gc"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            _cli.main()
        except SystemExit as end:
            status = end.code
    out, err = (stream.buffer.getvalue().decode() for stream in (out, err))
    assert "Traceback" not in err, err
    return SimpleNamespace(status=status, out=out, err=err, words=" ".join((out + err).split()))


def python(*arguments, env=None, **options):
    environment = os.environ | (env or {})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=200, **options
    )


def first_is_quick(values):
    """Values for `parametrize`: the first runs in `make test`, and the rest in `make test-long`."""
    first, *rest = values
    return [first, *(pytest.param(value, marks=pytest.mark.long) for value in rest)]
