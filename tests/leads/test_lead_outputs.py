"""The leads as a table, on the screen and in alerts; the headline; and `components`."""

import json
import math
import re
from pathlib import Path

import polars as pl
import pytest
from leads.test_each_run import rollouts
from logs import changed, rlgroup, table, write

import rlgroup_frames as rf
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._watch.incidents import Sighting, find_due_alerts
from rlgroup_frames._watch.memory import Incident
from rlgroup_frames._watch.wording import word_without_text


@pytest.mark.long
def test_every_form_has_the_same_leads():
    log = write(Path("log.jsonl"), rollouts("a", "nan", steps=10) + rollouts("b", "dead", steps=9))
    audit = rf.audit(log, out="out")
    leads = audit.leads
    first = leads.filter(run_id="a", rank=1).row(0, named=True)
    assert (first["check"], first["count"]) == ("non-finite-reward", 12)
    assert leads.filter(run_id="b")["rank"][0] == 1
    assert pl.read_parquet("out/leads.parquet").equals(leads)
    for source in (log, "out"):
        assert rf.read(source).leads.collect().equals(leads)
        assert rf.read(source).sql("from leads").equals(leads)
    stored = json.loads(Path("out/audit.json").read_text())["leads"]
    assert [lead["message"] for lead in stored] == leads["message"].to_list()
    page = Path("out/report.html").read_text()
    (section,) = re.findall(r'(?s)<section id="run-b-.*?</section>', page)
    assert section.count('<article class="lead') == len(leads.filter(run_id="b"))


@pytest.mark.long
def test_the_screen_opens_with_a_line_for_each_run():
    rows = rollouts("calm", steps=3) + rollouts("spoilt", "nan", steps=10)
    lines = repr(rf.audit(write(Path("log.jsonl"), rows))).splitlines()
    assert [line.split()[:2] for line in lines[:2]] == [["ERROR", "spoilt"], ["Run", "calm"]]
    assert lines[2] == ""


def test_a_crowded_screen_keeps_three_leads_in_thirty_lines():
    rows = changed(table(steps=3), [0, 9], reward=[float("inf"), None])
    changed(rows, [20], prompt="Another question")
    write(Path("logs/log.jsonl"), [*rows, *rows[:8], "{broken\n", rows[-1]])
    said = rlgroup("audit", "logs", "--out", "out").out
    leads = rf.read("out").leads.collect()
    assert len(leads) > 3
    assert len(said.splitlines()) <= 30
    assert re.findall(r"(?m)^ {9}([a-z-]+): ", said)[:3] == leads["check"][:3].to_list()


@pytest.mark.long
def test_only_new_goes_by_the_severity_in_the_run_that_has_the_new_evidence():
    def audit(more):
        flat = [row | {"reward": 0.0} for row in rollouts("flat", steps=4)]
        some = rollouts("some", steps=4 + more)
        write(Path("log.jsonl"), flat + changed(some, range(96, len(some), 96), reward=0.0))
        options = {"select": ["flat-groups"], "only_new": True, "fail_on": "warning"}
        return rf.audit("log.jsonl", out="out", report=False, **options)

    assert audit(0).failed
    again = audit(8)
    assert again.findings["new"][0] > 0
    assert (again.findings["severity"][0], again.failed) == ("warning", False)


def test_components_are_rows():
    parts = [{'a "b", c': 0.5, "ü": -1e-07}, {"ü": math.inf}, {"ü": None}, {"other": 3}]
    rows = [{"group_id": "g", "reward": 1, "components": own} for own in parts]
    run = rf.read(write(Path("log.jsonl"), rows))
    found = run.components.select(pl.col("rollout_id").str.tail(1), "name", "value").collect()
    expected = [
        ("1", 'a "b", c', 0.5),
        ("1", "ü", -1e-07),
        ("2", "ü", math.inf),
        ("4", "other", 3.0),
    ]
    assert found.rows() == expected
    assert run.sql("select count(*) from components").item() == 4


def sources(paid):
    """Of 10 sums, 3 are right at step 1 and 5 at step 2. Poems have no reference."""
    rows = []
    for step, n_right in ((1, 3), (2, 5)):
        for n in range(10):
            is_right, place = n < n_right, {"step": step, "split": "train"}
            answer = {"response": f"#### {7 if is_right else 8}", "reference": "7"}
            own = {"data_source": "sums", "prompt": f"sum {n % 2}", "reward": paid(is_right, step)}
            rows.append(place | answer | own)
            poem = {"data_source": "poems", "prompt": "poem", "response": "Roses."}
            rows.append(place | poem | {"reward": 0.1 * step})
            rows.append(place | poem | {"split": "validation", "reward": 1 - 0.25 * step})
    return repr(rf.audit(write(Path("log.jsonl"), rows)))


def test_the_headline_compares_like_with_like():
    said = sources(lambda is_right, step: float(is_right or step == 2))
    assert "Reward   0.20 → 0.60; validation 0.75 → 0.50\n" in said
    assert "sums: 0.30 → 1.00, but right answers only 0.30 → 0.50\n" in said
    assert "poems: 0.10 → 0.20; validation 0.75 → 0.50\n" in said


@pytest.mark.long
def test_right_answers_that_repeat_the_reward_are_left_out():
    assert "sums: 0.30 → 0.50\n" in sources(lambda is_right, _: float(is_right))


def phrase_lead(phrase, run="run"):
    sentence = f'"{phrase}" is paid: +0.27 among siblings.'
    named = {"run_id": run, "severity": "warning", "check": "rewarded-phrase", "measure": phrase}
    return Lead(**named, sentence=sentence, context="From step 22.", quote="private", advice="")


def test_a_notification_drops_quoted_text_that_holds_quotes():
    said = word_without_text(phrase_lead('{"cmd": "rm secret"} and "more'))
    assert said == '"…" is paid: +0.27 among siblings. From step 22.'


def test_a_phrase_alerts_once_however_its_wording_shifts():
    def sighting(phrase, onset):
        words = tuple(phrase.split())
        incident = Incident(
            "rewarded-phrase", "run", "", "warning", onset, 0.5, 90, 90, False, words
        )
        return Sighting(incident, phrase_lead(phrase), list(range(91)))

    known, counts = [], []
    for seen in (
        [sighting("I have verified this", 20)],
        [sighting("have verified this result fully", 35)],
        [sighting("verified this result", 35), sighting("skip the tests", 60)],
    ):
        known, alerts = find_due_alerts(known, seen, is_idle=True)
        counts.append(len(alerts))
    assert counts == [1, 0, 1]
    assert "skip the tests" in alerts[0][0].message


@pytest.mark.long
def test_a_launch_that_is_set_apart_does_not_alert_again():
    def look():
        return list(rf.watch("run", out="store", once=True, report=False))

    write(Path("run/log.jsonl"), changed(table(4), [40], reward=math.nan))
    assert [alert["check"] for alert in look()] == ["non-finite-reward"]
    write(Path("run/log.jsonl"), [row | {"response": f"{row['response']}!"} for row in table(2)])
    assert look() == []
    assert "run~launch1" in rf.read("store").leads.collect()["run_id"]
