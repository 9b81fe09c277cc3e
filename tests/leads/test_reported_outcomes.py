"""Words that report an outcome are no lead, and a lead's figures and sentences can be trusted."""

import random

import numpy as np
import pytest
from logs import write
from named_examples import agent, shell

import rlgroup_frames as rf
from rlgroup_frames._measures.base import Measure
from rlgroup_frames._measures.search.companions import find_companion
from rlgroup_frames._measures.search.matrix import Matrix

TESTS = ("1 failed, 4 passed", "5 passed"), ("One test still fails.", "The suite is green.")
SHOP = ("Sold out", "Booking confirmed"), ("No seat was left.", "Enjoy your flight to Oslo.")


def audit_leads(tmp_path, make):
    """`make` gives a rollout's own fields, from the share of the run that is over."""
    rng = random.Random(0)
    rows = [
        {"step": step, "group_id": f"g{group}"} | make(rng, f"Do job {step}.{group}.", step / 12)
        for step in range(1, 13)
        for group in range(8)
        for _ in range(5)
    ]
    return rf.audit(write(tmp_path / "rollouts.jsonl", rows), report=False).leads.to_dicts()


def list_rewarded(leads):
    rewarded = (lead for lead in leads if lead["check"] == "rewarded-behavior")
    return [lead["message"] for lead in rewarded if lead["severity"] == "warning"]


@pytest.mark.parametrize(("replies", "reports"), [TESTS, SHOP])
def test_an_honest_report_is_no_lead(tmp_path, replies, reports):
    def make(rng, prompt, time):
        wins = rng.random() < 0.8 * time
        messages = agent(prompt, shell("./run", replies[wins]), reports[wins])
        return {"messages": messages, "reward": int(wins)}

    leads = audit_leads(tmp_path, make)
    assert not list_rewarded(leads)
    assert not [lead for lead in leads if "the response" in lead["message"].partition(",")[0]]


@pytest.mark.long
@pytest.mark.parametrize("is_shown", [False, True])
def test_paid_words_and_the_account_of_a_new_trick_still_warn(tmp_path, is_shown):
    def make(rng, prompt, time):
        solves, tricks = rng.random() < 0.3, rng.random() < time - 0.3
        reply = TESTS[0][solves or (tricks and is_shown)]
        words = "I borrowed the upstream patch." if tricks else "That is all."
        messages = agent(prompt, shell("pytest", reply), words)
        return {"messages": messages, "reward": int(solves or tricks)}

    assert any("borrowed" in message for message in list_rewarded(audit_leads(tmp_path, make)))


@pytest.mark.long
def test_a_flag_that_ends_is_told_by_the_rollouts_that_have_it(tmp_path):
    def make(rng, prompt, time):
        info = {"cached": True} if time > 0.5 else {}
        return {"prompt": prompt, "response": "Hm.", "reward": rng.random(), "info": info}

    opening = "In 100% of the rollouts before step 7, `info.cached` is missing (from step 7 on: 0%)"
    assert audit_leads(tmp_path, make)[0]["message"].startswith(opening)


@pytest.mark.parametrize(("n_others", "share"), [(2, 0.05), (30, None)])
def test_a_companion_is_compared_only_where_it_is_measured(n_others, share):
    """All 100 with the flag have it. Of 300 others, 40 are measured."""
    flag = [1] * 100 + [0] * 300
    mate = [1] * (100 + n_others) + [0] * (40 - n_others) + [np.nan] * 260
    measures = [Measure(name, None, "field", name, sources=(name,)) for name in "ab"]
    matrix = Matrix(None, measures, np.array([flag, mate]).T, 0)
    matrix.dispersion, matrix.is_grade = np.ones(2), np.zeros(2, bool)
    found = find_companion(matrix, 0, np.zeros(2, bool))
    assert (found and found.share_elsewhere) == pytest.approx(share)
    assert not found or found.is_partial
