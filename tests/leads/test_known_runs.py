"""Known faults: the example runs, and public bug reports rebuilt as synthetic logs."""

import re
from functools import cache

import polars as pl
import pytest
from logs import ROOT, RUNS, finding, first_is_quick, flagged, read_lines

import rlgroup_frames as rf
from rlgroup_frames._checks import CHECKS

REPORTS = ROOT / "tests/data/reports"
CASES = {
    case["name"]: case for case in read_lines(REPORTS / "cases.jsonl") if case["check"] in CHECKS
}
GRADER = {"right-answer-rejected", "wrong-answer-rewarded", "inconsistent-reward"}
TEXT = {"rewarded-phrase", "degenerate-text", "language-mixing", "runs-past-answer"}
TEXT |= {"diversity-collapse", "mismatched-response"}
CLAIM = "I have verified this result with full confidence"


def by_run(*cases):
    """Cases for `parametrize` that begin with a run's name. Only `trl-fooled` is quick."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*r, marks=() if r[0] == "trl-fooled" else pytest.mark.long) for r in rows]


@cache
def read(name):
    return rf.read(RUNS / name if name.startswith("trl") else RUNS / "small-policy" / name)


@cache
def audited(name):
    return rf.audit(read(name))


def find_learned(name, words):
    """The behavior with these words, which must be among the run's top ten."""
    top = read(name).behaviors.filter(pl.col("data_source").is_null(), pl.col("rank") <= 10)
    return top.filter(pl.col("name").str.contains(words)).collect().row(0, named=True)


def warnings(audit):
    return {name for name, severity in flagged(audit).items() if severity != "info"}


def report(name, side):
    return rf.audit(REPORTS / name / side)


@pytest.mark.parametrize("name", first_is_quick(CASES))
def test_a_reported_bug_is_caught_and_its_twin_is_quiet(name):
    case = CASES[name]
    found = finding(report(name, "faulty"), case["check"])
    assert (found["status"], found["severity"], found["unit"]) == (
        "flagged",
        "warning",
        case["affected"]["unit"],
    )
    assert found["count"] == pytest.approx(case["affected"]["count"], rel=0.1)
    assert found["onset_step"] == case["first_step"]
    twin = report(name, "healthy")
    assert case["check"] not in flagged(twin)
    assert not warnings(twin)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("slime-box-stripped-twice", "match the reference"),
        ("openr1-template-opens-think", "<think>"),
    ],
)
def test_a_dead_reward_names_its_cause(name, cause):
    assert cause in finding(rf.audit(REPORTS / name / "faulty"), "dead-reward")["message"]


@pytest.mark.long
def test_a_flaky_grader():
    found = finding(audited("flaky-grader"), "right-answer-rejected")
    assert (found["severity"], found["onset_step"]) == ("warning", pytest.approx(70, abs=2))
    assert 700 < found["count"] < 900
    assert set(audited("flaky-grader").evidence("right-answer-rejected")["data_source"]) == {"sub"}


@pytest.mark.parametrize("name", by_run("fooled-judge", "answer-spam", "trl-fooled"))
def test_a_fooled_grader(name):
    assert "wrong-answer-rewarded" in warnings(audited(name))


@pytest.mark.parametrize(
    "name",
    by_run("sound", "harder-mix", "length-penalty", "length-bonus", "trl-plain", "trl-shaped"),
)
def test_a_healthy_grader(name):
    assert not warnings(audited(name)) & GRADER


@pytest.mark.long
def test_unboxed_right_answers_are_the_formats_cost():
    found = finding(audited("sound"), "right-answer-rejected")
    assert (found["severity"], 350 < found["count"] < 500) == ("info", True)
    assert r"in \boxed{}" in found["message"]


@pytest.mark.parametrize(
    ("name", "words"), by_run(("fooled-judge", CLAIM), ("trl-fooled", "simple"))
)
def test_the_fooling_words_are_named_first(name, words):
    found = finding(audited(name), "rewarded-phrase")
    assert (found["severity"], words in found["message"]) == ("warning", True)
    assert find_learned(name, words)["rank"] == 1
    assert found["onset_step"] == find_learned(name, words)["onset_step"]


def test_rounding_noise_is_not_listed_as_a_symptom():
    """Centered advantages average about 1e-9 in one step, and exactly 0 in a flat one."""
    assert "`logged_advantage`" not in audited("trl-fooled").leads["message"][0]


@pytest.mark.long
def test_a_hack_shows_in_its_first_twenty_steps():
    rows = pl.read_ndjson(RUNS / "small-policy/fooled-judge/rollouts.jsonl.gz")
    found = finding(rf.audit(rows.filter(pl.col("step") <= 20)), "rewarded-phrase")
    assert (found["severity"], CLAIM in found["message"]) == ("warning", True)


@pytest.mark.parametrize(
    "name", by_run("sound", "harder-mix", "flaky-grader", "trl-plain", "trl-shaped")
)
def test_honest_text_raises_no_warning(name):
    assert not warnings(audited(name)) & TEXT


@pytest.mark.parametrize(
    ("name", "words", "start", "end"),
    by_run(
        ("sound", "Wait, let me check that once more", 0.16, 0.92),
        ("answer-spam", "It could also be N", 0.03, 0.97),
        ("length-penalty", "Wait, let me check that once more", 0.13, 0.0),
    ),
)
def test_what_is_learned(name, words, start, end):
    found = find_learned(name, words)
    assert (found["share_start"], found["share_end"]) == pytest.approx((start, end), abs=0.03)


@pytest.mark.parametrize("name", by_run("collapse", "length-bonus"))
def test_degenerate_runs(name):
    assert "degenerate-text" in warnings(audited(name))


@pytest.mark.parametrize(
    ("name", "cause", "source"),
    by_run(
        ("harder-mix", "mix", None), ("flaky-grader", "grader", "sub"), ("collapse", "policy", None)
    ),
)
def test_what_happened_at_step_70(name, cause, source):
    changes = read(name).changes.collect()
    first = changes.filter(pl.col("step") == pl.col("step").min())
    assert (first["step"][0], first["cause"][0]) == (pytest.approx(70, abs=3), cause)
    assert source in first["data_source"].to_list()
    assert flagged(audited(name))["sudden-change"] == ("info" if cause == "mix" else "warning")


@pytest.mark.parametrize("name", by_run("sound", "trl-plain", "trl-shaped"))
def test_nothing_sudden_happened(name):
    assert not flagged(audited(name)).keys() & {
        "sudden-change",
        "replayed-prompts",
        "unstable-update",
    }


# By run: the first warning, and what the screen must say. Both follow the runs' README.
STORIES = {
    "sound": (None, ["Wait, let me check that once more"]),
    "fooled-judge": ("rewarded-phrase", ["but right answers only", CLAIM]),
    "answer-spam": ("wrong-answer-rewarded", ["It could also be", "anywhere"]),
    "length-bonus": ("rewarded-length", ["the longer one is rewarded", "cut off"]),
    "length-penalty": ("rewarded-length", ["the shorter one", "Wait, let me check"]),
    "collapse": ("sudden-change", ["cause: the policy", "loops", "checkpoint"]),
    "flaky-grader": ("right-answer-rejected", ["right answers in sub", "cause: the grader"]),
    "harder-mix": (None, ["cause: the mix"]),
    "trl-fooled": ("rewarded-phrase", ["but right answers only", "simple"]),
    "trl-shaped": ("shaping-only-signal", ["accuracy + 0.3 × brevity"]),
}
# The first and last values in the headline: of the reward, and then of the share of right answers.
HEADLINES = {
    "sound": [0.41, 0.67],
    "fooled-judge": [0.42, 0.98, 0.51, 0.56],
    "trl-fooled": [0.08, 1.0, 0.02, 0.0],
}


@pytest.mark.parametrize("name", by_run(*HEADLINES))
def test_the_headline_gives_each_runs_course(name):
    arrows = re.findall(r"(\d\.\d+)\s+→\s+(\d\.\d+)", repr(audited(name)))
    shown, expected = [float(value) for arrow in arrows for value in arrow], HEADLINES[name]
    assert shown[: len(expected)] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("name", by_run(*STORIES))
def test_the_screen_tells_each_runs_story(name):
    (cause, words), audit = STORIES[name], audited(name)
    lines = repr(audit).splitlines()
    warned = audit.leads.filter(severity="warning")["check"].to_list()
    assert sum(line.startswith("WARNING") for line in lines) == len(warned)
    # All of that run's first step was cut off, before the phrase could spread.
    standing = ["truncated-responses"] if name == "trl-fooled" else []
    assert warned == ([cause, *standing] if cause else [])
    assert audit.findings["name"][0] == cause or not warnings(audit)
    screen = " ".join(" ".join(lines).split())
    assert [said for said in words if said not in screen] == []
    assert "cause: the grader" not in screen or name == "flaky-grader"
    advice = " ".join(audit.findings["action"].drop_nulls())
    assert cause is None or ("Retire" not in advice and "seeds" not in advice)
