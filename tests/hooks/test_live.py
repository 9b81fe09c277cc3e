"""`pull` and the hook against the real Agent Lightning server, on 127.0.0.1.

`RLGROUP_AGL_PYTHON` names the interpreter of an environment that has it. `.ci/run` builds one.
"""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest
from formats.test_agent_lightning import ANSWERED, seqs
from logs import ROOT, rlgroup

import rlgroup_frames as rf

KEY = "test-key"
PYTHON = os.environ.get("RLGROUP_AGL_PYTHON")
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not PYTHON, reason="RLGROUP_AGL_PYTHON names no Agent Lightning environment"
    ),
]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("AGL_KEY", KEY)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        PYTHON,
        "-m",
        "agentlightning.server",
        "host=127.0.0.1",
        f"port={port}",
        f"key={KEY}",
    ]
    command.append("default_proxy.model_name=mock-model")
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"x-api-key": KEY}) as client,
    ):
        try:
            while not answers(client):
                assert process.poll() is None
                time.sleep(0.1)
            yield client
        finally:
            process.kill()


def answers(client):
    try:
        return client.get("/healthz").is_success
    except httpx.TransportError:
        return False


def finish(server, rollouts):
    server.post(
        "/api/rollouts", json=[{"rollout_id": name, "input": {}} for name in rollouts]
    ).raise_for_status()
    for name, events in rollouts.items():
        for event in events:
            server.post(f"/api/rollouts/{name}/attempt/0/events", json=event).raise_for_status()
        for state in ("running", "succeeded"):
            server.patch(
                f"/api/rollouts/{name}", json={"status": {"state": state}}
            ).raise_for_status()


def test_pull_then_triplets_equals_the_servers_view(server):
    rollouts = {f"r{n}": ANSWERED[n % len(ANSWERED)]["events"] for n in range(1100)}
    doomed = {f"gone{n}": [] for n in range(510)}  # a whole empty page, and a short one
    finish(server, doomed | rollouts)
    for name in doomed:
        server.delete(f"/api/rollouts/{name}").raise_for_status()
    result = rlgroup("pull", server.base_url, "--out", "a.jsonl")
    assert "Saved 1,100 rollouts" in result.out
    assert "510 had been deleted" in result.out
    expected = {}
    for name in rollouts:
        path = f"/api/rollouts/{name}/events"
        times = [event["timestamp"] for event in server.get(path).json()]
        view = server.get(path, params={"format": "triplet"}).json()
        assert len(set(times)) == len(times)
        if calls := [
            (times.index(e["timestamp"]),) for e in view if e["event_type"] == "model_request"
        ]:
            expected[name] = calls
    assert len(expected) > 1000
    run = rf.read("a.jsonl")
    assert seqs(rf.triplets(run.requests).collect()) == expected
    assert seqs(run.sql("from triplets('requests')")) == expected


def test_a_pull_resumes_and_needs_the_key(server, monkeypatch):
    finish(server, dict.fromkeys(("a", "b c", "d"), ANSWERED[5]["events"]))
    rlgroup("pull", server.base_url)
    archive = Path("rollouts.jsonl")
    whole = archive.read_bytes()
    archive.write_bytes(whole[:-20])
    assert "Saved 1 rollout " in rlgroup("pull", server.base_url).out
    assert archive.read_bytes() == whole
    monkeypatch.setenv("AGL_KEY", "wrong")
    assert "refused the key" in rlgroup("pull", server.base_url).err


def train(server, archive):
    Path("hook.py").write_text(rlgroup("hook").out)
    command = [PYTHON, ROOT / "tests/scripts/agl_trainer.py", str(server.base_url), KEY, "hook.py"]
    environment = os.environ | {"RLGROUP_ARCHIVE": archive}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "hook failed" not in result.stdout
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


def test_the_hook_archives_what_the_trainer_received(server):
    received, _ = train(server, "run/archive.jsonl")
    rows = rf.read("run").rollouts.collect()
    assert len(received) == 24
    assert rows["status"].eq("error").sum() == 4
    names = ["rollout_id", "step", "group_id", "reward", "n_turns"]
    assert sorted(map(list, rows.select(names).rows())) == sorted(received)


def test_a_hook_that_cannot_write_does_not_stop_training(server):
    received, errors = train(server, "hook.py/archive.jsonl")
    assert len(received) == 24
    assert errors.count("was not archived") == 5


def test_the_hook_called_by_other_code_fetches_from_the_named_server(server):
    finish(server, {"r": [{"event_type": "reward", "data": {"value": 0.5}}]})
    Path("hook.py").write_text(rlgroup("hook").out)
    script = (
        "import sys; from agentlightning import hooks, schemas;"
        "hooks.load_hooks('hook.py').on_failed(schemas.Rollout.model_validate_json(sys.argv[1]), 0)"
    )
    rollout = json.dumps(server.get("/api/rollouts/r").json()["rollout"])
    environment = os.environ | {"AGL_BASE_URL": str(server.base_url)}
    subprocess.run([PYTHON, "-c", script, rollout], env=environment, check=True)
    rows = rf.read("rollouts.jsonl").rollouts.select("rollout_id", "step", "reward").collect()
    assert rows.rows() == [("r", None, 0.5)]
