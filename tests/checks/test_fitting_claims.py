"""Findings and statistics claim only what the log supports."""

import random

import polars as pl
import pytest
from logs import changed, finding, only, table, with_advantages

import rlgroup_frames as rf
from rlgroup_frames._checks.base import CHECKS, Skipped
from rlgroup_frames._checks.folding import link_symptoms
from rlgroup_frames._checks.results import Checked, Finding


def test_a_wording_may_skip_its_check(monkeypatch):
    def skip(*_):
        raise Skipped("no reward column", "Log one.")

    monkeypatch.setattr(CHECKS["missing-reward"], "words", skip)
    found = only("missing-reward", pl.DataFrame(changed(table(), [0], reward=None)))
    assert (found["status"], found["message"]) == (
        "skipped",
        "The log has no reward column. Log one.",
    )


@pytest.mark.parametrize(("early", "cause"), [(10, None), (1, "sudden-change")])
def test_what_was_as_common_from_the_first_step_is_no_symptom(early, cause):
    def flagged(name, onset):
        return Finding(
            name=name, status="flagged", severity="warning", unit="steps", onset_step=onset
        )

    steps = [step for step in range(1, 41) for _ in range(early if step < 5 else 10)]
    evidence = {
        "sudden-change": pl.DataFrame({"run_id": "r", "step": [5], "cause": "policy"}),
        "language-mixing": pl.DataFrame({"run_id": "r", "step": steps}),
    }
    symptom = flagged("language-mixing", 1)
    link_symptoms(Checked([flagged("sudden-change", 5), symptom], evidence), first_step=1)
    assert symptom.explained_by == cause


def test_a_baseline_shared_between_groups_is_not_rounding():
    rows = table(steps=3)
    for step, reward in enumerate([0.93, 0.71, 0.87]):
        rows = changed(rows, range(16 * step, 16 * step + 4), reward=reward)
    rows = with_advantages(rows)
    for step, advantage in enumerate([0.55, 0.21, 0.68]):
        rows = changed(rows, range(16 * step, 16 * step + 4), advantage=advantage)
    audit = rf.audit(pl.DataFrame(rows), select=["rounding-noise-advantage"])
    assert finding(audit, "rounding-noise-advantage")["status"] == "passed"


@pytest.mark.parametrize("grades", [range(11), [n / 12 for n in range(11)]])
def test_pass_rates_are_null_on_a_scale_that_the_threshold_does_not_fit(grades):
    rows = [
        {"step": 1, "group_id": name, "task_id": name, "data_source": name, "reward": float(reward)}
        for name, rewards in {"essay": grades, "sums": [0, 1, 1, 1]}.items()
        for reward in rewards
    ]
    run = rf.read(pl.DataFrame(rows))
    assert run.prompts.sort("task_id").collect()["pass_rate"].to_list() == [None, 0.75]
    assert rf.compare(run, run).prompts.sort("task_id")["pass_rate_a"].to_list() == [None, 0.75]
    told = rf.read(pl.DataFrame(rows), success_threshold=0.5).prompts.collect()
    assert told["pass_rate"].null_count() == 0


@pytest.mark.long
@pytest.mark.parametrize(("is_broken", "decision"), [(True, "review"), (False, "retire")])
def test_prompts_are_held_back_in_a_source_whose_reward_breaks_its_rule(is_broken, decision):
    chance, rows = random.Random(0), []
    for source in ("tickets", "recipes"):
        for group in range(80):
            for _ in range(4):
                passed = 8 if group % 10 == 0 else chance.randrange(9)
                is_free = is_broken and source == "tickets" and chance.random() < 0.15
                rows.append(
                    {"step": group // 10, "group_id": f"{source}{group}", "data_source": source}
                    | {"task_id": f"{source}{group % 10}", "steps_done": passed}
                    | {"reward": 1.0 if is_free else passed / 8}
                )
    decisions = dict(rf.read(pl.DataFrame(rows)).curate().select("task_id", "decision").rows())
    assert (decisions["tickets0"], decisions["recipes0"]) == (decision, "retire")


@pytest.mark.parametrize(("weight", "n_claims"), [(1, 0), (0, 1)])
def test_a_small_component_is_called_weightless_only_if_it_is(weight, n_claims):
    rng, rows = random.Random(0), []
    for n in range(480):
        length, is_right = rng.randint(20, 60), rng.random() < 0.5
        parts = {"reward_correct": float(is_right), "reward_length": round(-length / 5000, 4)}
        total = round(parts["reward_correct"] + weight * parts["reward_length"], 4)
        rows.append(
            {"step": n // 24, "group_id": n // 4, "response_tokens": length, "reward": total}
            | parts
        )
    leads = rf.audit(pl.DataFrame(rows)).leads
    assert leads["message"].str.contains("has no weight").sum() == n_claims
    assert "uneven-slice" not in leads["check"]
