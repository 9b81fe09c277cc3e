"""Alerts for a live run, sent to a server that the test starts."""

import gzip
import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from logs import RUNS, changed, rlgroup, table, write
from writers import sums

import rlgroup_frames as rf
from rlgroup_frames._watch.memory import Alert, Unsent
from rlgroup_frames._watch.sending import Targets


@pytest.fixture
def inbox(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.received += [body] * (server.status == 200)
            server.paths.append(self.path)
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.paths, server.status = [], [], 200
        server.url = f"json://127.0.0.1:{server.server_port}/secret-path"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def audit_once(**options):
    return list(rf.watch("run", out="store", once=True, report=False, **options))


def feed(name, stops, **options):
    """The alerts for an example run that grows up to each of these steps in turn."""
    with gzip.open(RUNS / "small-policy" / name / "rollouts.jsonl.gz", "rt") as file:
        lines = file.readlines()
    alerts, done = [], 0
    for stop in stops:
        write(Path("run/log.jsonl"), lines[96 * done : 96 * stop], "a")
        alerts, done = alerts + [(stop, alert) for alert in audit_once(**options)], stop
    return alerts


@pytest.mark.long
def test_a_collapse_alerts_once_and_soon(inbox):
    ((stop, alert),) = feed("collapse", [*range(69, 77), 110, 120], notify=inbox.url)
    assert (alert["check"], alert["run_id"]) == ("sudden-change", "run")
    assert 70 <= alert["step"] <= stop <= 75
    (sent,) = inbox.received
    assert "sudden-change" in sent["title"]
    assert "boxed" in alert["message"]
    assert "boxed" not in sent["message"]


@pytest.mark.long
def test_a_healthy_run_sends_nothing():
    assert feed("sound", [7, 30, 73, 120]) == []


def append_missing_rewards(steps, bad):
    """The share `bad(step)` of each step's 64 rollouts lacks a reward."""
    rows = table(max(steps), 16)
    changed(rows, [n for n, r in enumerate(rows) if n % 64 < 64 * bad(r["step"])], reward=None)
    return write(Path("run/log.jsonl"), [row for row in rows if row["step"] in steps], "a")


@pytest.mark.long
def test_an_incident_alerts_again_only_when_worse_or_back():
    def bad(step):
        return 0.1 if 5 <= step <= 30 or step > 62 else 0.6 if 30 < step <= 40 else 0

    reasons, done = {}, 0
    for stop in (4, 12, 20, 30, 36, 40, 60, 70):
        append_missing_rewards(range(done + 1, stop + 1), bad)
        done = stop
        for alert in audit_once(select=["missing-reward"]):
            reasons[stop] = alert["reason"]
    assert reasons == {12: "new", 36: "worse", 70: "returned"}


@pytest.mark.long
def test_a_half_written_step_raises_no_alert():
    rows = table(9, 16)
    write(Path("run/log.jsonl"), [*rows[: 64 * 8 + 31], json.dumps(rows[-1])[:30]])
    assert rf.audit("run", fail_on="warning").failed
    assert audit_once() == []
    write(Path("run/log.jsonl"), rows[: 64 * 8] + [r | {"reward": None} for r in rows[64 * 8 :]])
    assert audit_once() == []
    write(Path("run/log.jsonl"), changed(rows, [-1], reward=float("nan")))
    assert [alert["check"] for alert in audit_once()] == ["non-finite-reward"]


def test_one_runs_unfinished_step_does_not_hide_that_step_of_another_run():
    growing = changed(table(4, run_id="growing"), [16], reward=float("nan"))
    stalled = table(2, run_id="stalled")[:-8]
    write(Path("run/log.jsonl"), growing + stalled)
    alerts = audit_once(select=["non-finite-reward"])
    assert [(alert["check"], alert["run_id"]) for alert in alerts] == [
        ("non-finite-reward", "growing")
    ]


def test_a_failed_notification_is_kept_and_tried_again(inbox):
    write(Path("run/log.jsonl"), changed(table(3), [5], reward=float("nan")))
    command = ["watch", "run", "--out", "store", "--once", "--no-report", "--json"]
    inbox.status = 500
    first = rlgroup(*command, "--notify", inbox.url)
    assert (first.status, json.loads(first.out)["step"], inbox.received) == (1, 1, [])
    message = json.loads(first.out)["message"]
    inbox.status = 200
    for _ in "12":
        again = rlgroup(*command, "--notify", inbox.url)
        assert (again.status, again.out, len(inbox.received)) == (0, "", 1)
    unquoted, _ = message.split(" Example: ")
    assert "1 of 48 rollouts" in unquoted
    closing = f"The audit is in {Path('store').absolute()}"
    assert inbox.received[0]["message"].splitlines() == [f"run: {unquoted}", closing]
    assert not any(
        b"secret-path" in p.read_bytes() for p in Path("store").rglob("*") if p.is_file()
    )


@pytest.mark.long
def test_a_kept_alert_goes_to_the_url_that_replaces_a_wrong_one(inbox):
    write(Path("run/log.jsonl"), changed(table(3), [5], reward=float("nan")))
    inbox.status = 404
    audit_once(notify=f"{inbox.url}/wrong")
    audit_once(notify=f"{inbox.url}/wrong-again")
    audit_once()
    inbox.status = 200
    for urls in ([inbox.url], [inbox.url], [inbox.url, f"{inbox.url}/added-later"]):
        assert (audit_once(notify=urls), len(inbox.received)) == ([], 1)


def test_log_text_is_sent_only_when_asked_and_stays_text(inbox):
    write(Path("run/log.jsonl"), sums("Tell <!channel> and @here."))
    audit_once(notify=inbox.url, notify_text=True, select=["rewarded-phrase"])
    (sent,) = inbox.received
    assert "channel" in sent["message"]
    assert not set("<@") & set(sent["message"])


@pytest.mark.long
def test_a_killed_watch_neither_repeats_nor_drops(inbox):
    def watch_until(until):
        command = [sys.executable, "-m", "rlgroup_frames", "watch", "run", "--out", "store"]
        command += ["--every", "0.1", "--no-report", "--notify", inbox.url]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            deadline = time.time() + 90
            while not until() and time.time() < deadline:
                time.sleep(0.05)
            process.kill()

    def remembers(unsent):
        memory = Path("store/_store/alerts.json")
        return memory.exists() and len(json.loads(memory.read_text())["unsent"]) == unsent

    write(Path("run/log.jsonl"), changed(table(3), [5], reward=float("nan")))
    inbox.status = 500
    watch_until(lambda: remembers(1))
    inbox.status = 200
    watch_until(lambda: remembers(0))
    audit_once(notify=inbox.url)
    assert len(inbox.received) == 1


def test_mistakes_are_refused_at_once():
    assert (
        "not one that Apprise knows" in rlgroup("watch", "run", "--out", "s", "--notify", "x").err
    )
    assert "positive" in rlgroup("watch", "run", "--out", "s", "--every", "0").err
    assert "Unknown estimator" in rlgroup("watch", "run", "--out", "s", "--estimator", "x").err
    assert "does not exist" in rlgroup("watch", "run", "--out", "s", "--once").err


def send(url, summary="A fault."):
    targets = Targets([url], with_text=False)
    alert = Alert("check", "error", "run", 1, summary, "new", [])
    return targets.send(Unsent(alert, summary, [], closing="The audit is here."), targets.names[0])


def test_a_webhook_gets_its_query(inbox):
    assert send(inbox.url.replace("json", "http") + "?token=a%2Fb%2B%3D&api-version=2")
    (path,) = map(urlsplit, inbox.paths)
    assert path.path == "/secret-path"
    assert parse_qs(path.query) == {"token": ["a/b+="], "api-version": ["2"]}


def test_a_refusal_gives_its_reason_and_not_the_url(inbox, caplog):
    inbox.status = 403
    assert not send(inbox.url)
    (said,) = (record.message for record in caplog.records if record.name == "rlgroup_frames")
    assert "403" in said
    assert "secret-path" not in said


def test_a_long_message_fits_a_chat_service_and_keeps_its_closing(inbox):
    send(inbox.url, "Run `rlgroup whatif`. " * 200)
    message = inbox.received[0]["message"]
    assert len(message) <= 900
    assert message.startswith("run: Run 'rlgroup whatif'.")
    assert message.endswith("The audit is here.")


@pytest.mark.long
def test_a_refused_alert_does_not_hold_up_the_next(inbox):
    for name in "ab":
        write(Path("run", name, "log.jsonl"), changed(table(3), [5], reward=float("nan")))
    inbox.status = 400
    assert len(audit_once(notify=inbox.url, select=["non-finite-reward"])) == len(inbox.paths) == 2
