"""`pull` against a mock server on 127.0.0.1 that misbehaves."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from logs import read_lines, rlgroup

from rlgroup_frames._api import pull


class Mock(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/rollouts/")
        self.server.asked.append(path)
        trouble = self.server.trouble.get(path, [])
        status = trouble.pop(0) if trouble else 200
        if status == "slow":
            time.sleep(0.4)
            return
        body = [] if path.endswith("events") else {"rollout": {"rollout_id": path}}
        if path == "terminal":
            body = {
                "items": [{"rollout_id": name} for name in "abc"],
                "next_after": 3,
                "total_terminal": 3,
            }
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(body, indent=1).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def pulled(monkeypatch):
    monkeypatch.setattr(pull, "FIRST_WAIT", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def run(trouble):
            server.trouble, server.asked = trouble, []
            result = rlgroup("pull", f"http://127.0.0.1:{server.server_port}", "--timeout", "0.3")
            result.asked = server.asked
            return result

        yield run
        server.shutdown()


def archived():
    return [line["rollout"]["rollout_id"] for line in read_lines(Path("rollouts.jsonl"))]


def test_passing_trouble_is_retried_and_a_vanished_rollout_counted(pulled):
    result = pulled({"terminal": [503], "a": ["slow", 429], "b/events": [404]})
    assert (result.status, archived()) == (0, ["a", "c"])
    assert "1 vanished during this pull" in result.out


def test_retries_are_bounded_and_the_next_pull_fills_the_gap(pulled):
    result = pulled({"b": [500] * 99})
    assert (result.status, result.asked.count("b"), archived()) == (2, 4, ["a", "c"])
    assert pulled({}).asked == ["terminal", "b", "b/events"]


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ([404], "does not answer like"),
        ([302], "HTTP 302"),
        pytest.param(["slow"] * 4, "timed out", marks=pytest.mark.long),
    ],
)
def test_a_useless_server_is_an_error(pulled, trouble, message):
    result = pulled({"terminal": trouble})
    assert (result.status, set(result.asked)) == (2, {"terminal"})
    assert message in result.err


def test_another_file_is_not_appended_to(pulled):
    Path("rollouts.jsonl").write_text("my notes")
    assert "left untouched" in pulled({}).err
    assert Path("rollouts.jsonl").read_text() == "my notes"
