"""Audit and re-score `logs` on two Ray nodes. Runs only where loopback is the only network."""

import socket
import subprocess
import sys

import ray._common.usage.usage_lib as usage
import ray._private.accelerators.tpu as tpu

from rlgroup_frames import _cli
from rlgroup_frames._engine import partitions
from rlgroup_frames._ingest import chunks

with open("/proc/net/route") as routes:
    assert len(routes.readlines()) <= 1, "there is a route out"
assert "eth0" not in dict(socket.if_nameindex()).values()
replaced = (usage.get_cloud_from_metadata_requests, usage.UsageReportClient.report_usage_data)
assert {function.__module__ for function in (*replaced, tpu._get_tpu_metadata)} == {"sitecustomize"}

start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--node-ip-address=127.0.0.1"]
start += ["--num-cpus=1", "--disable-usage-stats", "--object-store-memory=100000000"]
head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={sys.argv[1]}"]
subprocess.run([*start, *head], check=True)
subprocess.run([*start, "--address=127.0.0.1:6379"], check=True)

chunks.LEAST_BYTES, partitions.PARTITION_ROWS = 20_000, 100
for command in (
    ["audit", "logs", "--out", "spread", "--no-report", "--fail-on", "never"],
    ["rescore", "spread", "--with", "grader.py:grade", "--out", "spread-rescored"],
):
    sys.argv = ["rlgroup", *command, "--ray", "127.0.0.1:6379"]
    try:
        _cli.main()
    except SystemExit as end:
        assert not end.code, f"{command[0]} exited with {end.code}"
