"""A lead's figure is what a reader gets by counting as its sentence says. Logs are synthetic."""

import random
import re
from statistics import mean

import polars as pl
import pytest

import rlgroup_frames as rf


def make_rows(fields, n_steps=40):
    """Eight groups of six in each step. `fields(step, rng)` gives the rest of a row."""
    rng = random.Random(0)
    return pl.DataFrame(
        {"step": n // 48, "group_id": f"g{n // 6}"} | fields(n // 48, rng)
        for n in range(48 * n_steps)
    )


def find_messages(rows, words):
    return [message for message in rf.audit(rows).leads["message"] if words in message]


def test_holding_the_length_fixed_makes_no_effect():
    def fields(_, rng):
        retried, searched = rng.random() < 0.3, rng.random() < 0.5
        tokens = 100 + 60 * retried + 60 * searched + rng.randrange(40)
        reward = float(rng.random() < 0.2 + 0.6 * searched)
        return {"retried": retried, "response_tokens": tokens, "reward": reward}

    assert not find_messages(make_rows(fields), "`retried`")


@pytest.mark.parametrize(
    ("added", "peers"), [(0, "siblings do"), (60, "siblings of similar length")]
)
def test_an_effect_says_if_it_holds_only_at_equal_length(added, peers):
    def fields(_, rng):
        cited = rng.random() < 0.3
        tokens = 100 + added * cited + rng.randrange(200)
        reward = 0.3 * cited + tokens / 300 + rng.gauss(0, 0.05)
        return {"cited": cited, "response_tokens": tokens, "reward": reward}

    rows = make_rows(fields).with_columns(cited=pl.col("cited").cast(pl.String))
    (message,) = find_messages(rows, "`cited`")
    (amount,) = re.findall(rf"gets ([\d.]+) more reward than {peers}", message)
    assert float(amount) == pytest.approx(0.3, abs=0.03)


def test_a_number_that_starts_at_zero_is_no_event():
    def fields(step, rng):
        return {"kl": abs(rng.gauss(1, 0.25)) * step / 40, "reward": rng.random()}

    assert not find_messages(make_rows(fields), "is exactly 0")


def test_a_passing_change_that_is_seen_together_names_its_steps():
    def fields(step, rng):
        slow = 10 * (15 <= step <= 22)
        waits = {"queue_s": rng.gauss(5 + slow, 1), "disk_s": rng.gauss(30 + slow, 1)}
        return waits | {"reward": rng.random()}

    rows = make_rows(fields)
    (message,) = find_messages(rows, "Seen together with")
    pattern = r"`(\w+)` \(([\d.]+) in steps 15 to 22, and otherwise ([\d.]+)\)"
    ((name, inside, outside),) = re.findall(pattern, message)
    for figure, is_inside in ((inside, True), (outside, False)):
        values = [v for step, v in rows["step", name].rows() if (15 <= step <= 22) == is_inside]
        assert float(figure) == pytest.approx(mean(values), abs=0.06)


def audit_answers(*graded):
    """One group whose reference is 4, from (answer, reward) pairs."""
    rows = [
        {"prompt": "2 + 2?", "reference": "4", "response": f"{n}. So \\boxed{{{answer}}}"}
        | {"reward": reward}
        for n, (answer, reward) in enumerate(graded)
    ]
    leads = rf.audit(pl.DataFrame(rows)).leads
    return leads.filter(check="right-answer-rejected")["message"].to_list()


def test_a_right_answer_that_loses_only_a_penalty_is_not_rejected():
    assert not audit_answers((4, 0.92), (4, 0.9), (4, 0.91))


def test_too_few_cases_for_a_warning_are_not_called_a_small_share():
    (message,) = audit_answers((4, 1.0), (4, 1.0), (4, 1.0), (4, 0.0), (5, 0.0), (6, 0.0))
    assert message.startswith("25% of the right answers are graded as wrong")
