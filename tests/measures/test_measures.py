"""A measure is declared once, and has the same onset everywhere. The runs are synthetic."""

import random

import polars as pl
import pytest
from logs import finding, only
from writers import sums

import rlgroup_frames as rf
from rlgroup_frames._measures.base import MEASURES, Measure
from rlgroup_frames._measures.onset import find_onset

LOOP = "and once more we go " * 30


def test_a_new_measure_reaches_every_table_and_finding(monkeypatch):
    sorry = pl.col("words").str.contains("I apologise")
    quote = pl.col("words").str.extract(r"(I apologise\W)")
    new = Measure("apology", sorry, "defect", "the policy apologises", "high", quote=quote)
    monkeypatch.setitem(MEASURES, new.name, new)
    rows = sums()
    for row in rows:
        row["response"] = "I apologise. " * (row["step"] >= 14) + row["response"]
    run = rf.read(pl.DataFrame(rows))
    shares = [float(step >= 14) for step in sorted({row["step"] for row in rows})]
    overall = run.series.filter(pl.col("data_source").is_null(), metric="apology")
    assert overall.collect()["value"].to_list() == shares
    assert run.behaviors.filter(name="apology").collect()["onset_step"].to_list() == [14]
    changes = run.changes.filter(metric="apology").select("step", "is_harmful").collect()
    assert changes.rows() == [(14, True)]
    quotes = run.sql("select distinct quote from cases where name = 'apology'")
    assert quotes.rows() == [("I apologise.",)]
    assert only("sudden-change", run)["onset_step"] == 14


@pytest.mark.parametrize(
    ("level", "earliest", "latest"),
    [
        (lambda step: 0.1 if step < 25 else 0.5, 25, 25),
        (lambda step: 0.9 if step < 40 else 0.4, 40, 40),
        (lambda step: 0.6 if 20 <= step < 26 else 0.05, 20, 20),
        (lambda step: 0.05 + 0.03 * min(max(step - 19, 0), 30), 18, 24),
    ],
    ids=["jump", "fall", "window", "ramp"],
)
@pytest.mark.parametrize("is_share", [True, False])
def test_onsets(level, earliest, latest, is_share):
    rng, steps = random.Random(0), range(1, 61)
    totals = [sum(rng.random() < level(step) for _ in range(100)) for step in steps]
    assert earliest <= find_onset(steps, [100] * 60, totals, is_share=is_share) <= latest


def test_noise_has_no_onset():
    rng = random.Random(0)
    for _ in range(20):
        totals = [4 * sum(rng.random() < 0.3 for _ in range(16)) for _ in range(80)]
        assert find_onset(range(80), [64] * 80, totals, is_share=True) is None


def test_a_return_to_the_first_level_is_no_onset():
    totals = [100, 60, 55, 50, 60, 55, *[100] * 10]
    assert find_onset(range(16), [100] * 16, totals, is_share=True, direction=1) is None


@pytest.mark.long
def test_a_fault_that_flickers_before_it_stays_has_one_onset():
    rng, rows = random.Random(0), sums(steps=40)
    for row in rows:
        share = {21: 0.8, 22: 0.5, 24: 0.3}.get(row["step"], row["step"] > 24)
        if rng.random() < share:
            row |= {"response": LOOP, "reward": 0.0}
    run = rf.read(pl.DataFrame(rows))
    assert finding(rf.audit(run), "degenerate-text")["onset_step"] == 21
    assert run.behaviors.filter(name="loop").collect()["onset_step"].to_list() == [21]
    assert set(run.changes.collect()["step"]) == {21}


@pytest.mark.long
def test_loops_without_siblings_are_not_called_unpenalized():
    rows = [row | {"prompt": f"{n}: {row['prompt']}"} for n, row in enumerate(sums(steps=4))]
    for row in rows[::3]:
        row |= {"response": LOOP, "reward": 0.0}
    found = only("degenerate-text", pl.DataFrame(rows))
    assert (found["status"], "neither" in found["message"]) == ("flagged", False)


@pytest.mark.parametrize(
    ("n_untold", "share"), [(2, 0.5), pytest.param(10, None, marks=pytest.mark.long)]
)
def test_answers_that_cannot_be_judged_are_not_wrong(n_untold, share):
    told = ["<answer>B</answer>", "<answer>C</answer>"] * (10 - n_untold // 2)
    rows = [
        {"step": step, "prompt": f"Which is it, in {step}?", "reference": "B"}
        | {"response": text, "reward": float("B" in text)}
        for step in (1, 2)
        for text in told + ["It may be one of them"] * n_untold
    ]
    run = rf.read(pl.DataFrame(rows))
    assert run.steps.collect()["right_share"].to_list() == [share] * 2
    followed = run.series.filter(metric="right_answers").collect()["value"]
    assert set(followed) == {share} - {None}


@pytest.mark.long
def test_a_large_clean_run_hides_no_fault_of_a_small_one():
    small = [row | {"run_id": "small"} for row in sums(steps=6)]
    for row in small[::50]:
        row["response"] = LOOP
    large = [row | {"run_id": "large"} for row in sums(steps=40)]
    alone, both = (only("degenerate-text", pl.DataFrame(rows)) for rows in (small, small + large))
    assert alone["count"] == both["count"] == len(small[::50])


@pytest.mark.parametrize(
    ("jitter", "status"), [(8, "flagged"), pytest.param(10_000, "passed", marks=pytest.mark.long)]
)
def test_a_resume_in_nearly_the_same_order(jitter, status):
    rng = random.Random(0)
    again = sorted(range(160), key=lambda n: n + rng.uniform(-jitter, jitter))
    rows = [
        {"step": 1 + place // 8, "prompt": f"Task {task}", "response": "ok", "reward": reward}
        for place, task in enumerate([*range(160), *again])
        for reward in (0.0, 1.0)
    ]
    found = only("replayed-prompts", pl.DataFrame(rows))
    assert found["status"] == status
    assert status == "passed" or found["onset_step"] == 21
