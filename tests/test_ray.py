"""A real two-node cluster, in namespaces that reach nothing and end with the test."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from logs import ROOT, rlgroup, verl, write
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


def test_ray_is_never_started():
    result = rlgroup("audit", write(Path("1.jsonl"), verl(1)), "--out", "o", "--ray", "local")
    assert result.status == 2
    assert "never starts one" in result.err
