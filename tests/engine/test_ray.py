"""A real two-node cluster, in namespaces that reach nothing and end with the test."""

import os
import random
import secrets
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import polars as pl
import pytest
from logs import ROOT, rlgroup, verl, write
from polars.testing import assert_frame_equal
from simulated import healthy_run
from stores import assert_same

import rlgroup_frames as rf

ISOLATED = [
    "unshare",
    "-rnpf",
    "--kill-child",
    "--mount-proc",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


def agent_rows():
    """A synthetic agent that calls a tool, and whose answers are mostly wrong from step 20 on."""
    rng = random.Random(0)
    for step, task, _ in product(range(40), range(8), range(4)):
        right = rng.random() < (0.8 if step < 20 else 0.1)
        asks = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
        messages = [
            {"role": "user", "content": f"What is {step} + {task}?"},
            {"role": "assistant", "content": "", "tool_calls": [asks]},
            {"role": "tool", "tool_call_id": "1", "content": str(step + task)},
            {"role": "assistant", "content": f"It is \\boxed{{{step + task + (not right)}}}."},
        ]
        about = {"step": step, "group_id": f"t{task}", "reference": str(step + task)}
        yield about | {"messages": messages, "reward": float(right)}


@pytest.mark.long
def test_a_cluster_gives_the_local_result_though_a_worker_is_killed():
    if not find_spec("ray"):
        pytest.skip("the ray extra is not installed")
    if (
        not shutil.which("unshare")
        or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode
    ):
        pytest.skip("Ray is started only in a loopback-only namespace, which needs unshare and ip")
    for seed in (0, 3, 4):
        healthy_run(Path(f"logs/run{seed}"), seed)
    write(Path("logs/agent/rollouts.jsonl"), agent_rows())
    Path("grader.py").write_text("def grade(response, reference):\n    return len(response) % 2\n")
    notes, scripts = Path("notes").absolute(), ROOT / "tests/scripts"
    notes.mkdir()
    environment = os.environ | {
        "PYTHONPATH": str(scripts / "ray_site"),
        "CLUSTER_NOTES": str(notes),
    }
    environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # socket paths are limited in length
        command = [*ISOLATED, sys.executable, scripts / "ray_cluster.py", short]
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=240
        )
    assert result.returncode == 0, result.stdout + result.stderr
    assert (notes / "killed").exists()
    assert len(list(notes.glob("node-*"))) == 2
    rf.audit("logs", out="local", report=False)
    assert_same("spread", "local")
    rf.rescore("local", "grader.py:grade", out="local-rescored")
    tables = [f"/{name}" for name in ("answers", "behaviors", "tool_calls", "changes")]
    for name in [*tables, "-rescored/rescored"]:
        spread, local = (pl.read_parquet(f"{store}{name}.parquet") for store in ("spread", "local"))
        assert len(local), name
        assert_frame_equal(spread, local, check_row_order=False)


def test_ray_is_never_started():
    result = rlgroup("audit", write(Path("1.jsonl"), verl(1)), "--out", "o", "--ray", "local")
    assert result.status == 2
    assert "never starts one" in result.err
