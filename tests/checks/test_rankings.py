"""Graders that reject right answers for their form, prefer wrong ones, or lose their format."""

import random

import polars as pl
import pytest

import rlgroup_frames as rf


def sums(write, steps=12, groups=12):
    """Half of the answers are right. `write` gives a rollout's response and rewards."""
    rng, rows = random.Random(0), []
    for step in range(steps):
        for group in range(groups):
            a, b = rng.randrange(10, 500), rng.randrange(10, 500)
            for _ in range(4):
                is_right = rng.random() < 0.5
                said = a + b + (0 if is_right else rng.randrange(1, 50))
                task = {"prompt": f"What is {a} plus {b}?", "reference": str(a + b)}
                own = write(step, said, is_right, rng)
                rows.append({"step": step, "group_id": f"g{group}", **task, **own})
    return pl.DataFrame(rows)


def boxed_at(rate):
    def write(step, said, is_right, rng):
        is_boxed = rng.random() < rate(step)
        text = rf"It comes to \boxed{{{said}}}." if is_boxed else f"It comes to {said} in all."
        return {"response": text, "reward": float(is_right and is_boxed)}

    return write


def warnings(audit):
    return audit.leads.filter(pl.col("severity") != "info")


@pytest.mark.long
def test_a_grader_that_rejects_most_right_answers_warns_whatever_form_it_wants():
    (lead,) = warnings(rf.audit(sums(boxed_at(lambda step: 0.3)))).to_dicts()
    assert lead["check"] == "right-answer-rejected"
    share = int(lead["message"].split("rejects ")[1].split("%")[0])
    assert 62 <= share <= 78


def test_a_form_that_is_soon_learned_is_no_warning():
    rows = sums(boxed_at(lambda step: 0.5 + step / 8))
    (finding,) = rf.audit(rows, select=["right-answer-rejected"]).findings.to_dicts()
    assert (finding["status"], finding["severity"]) == ("flagged", "info")
    assert r"expects the answer in \boxed{}" in finding["message"]


def tidy(worth):
    def write(step, said, is_right, rng):
        is_tidy = rng.random() < 0.5
        parts = {"accuracy": float(is_right), "neatness_reward": float(is_tidy)}
        text = f"{'First, add them. ' * is_tidy}That is {said}"
        return {"response": text, "reward": is_right + worth * is_tidy, **parts}

    return write


@pytest.mark.long
def test_inversions_are_counted_by_pair_and_blamed_on_their_component():
    rows = sums(tidy(2))
    pairs = [
        wrong["reward"] > right["reward"]
        for group in rows.partition_by("step", "group_id")
        for wrong in group.filter(accuracy=0).to_dicts()
        for right in group.filter(accuracy=1).to_dicts()
    ]
    expected = f"in {sum(pairs) / len(pairs):.0%} of the {len(pairs)} pairs"
    # Without references, the logged accuracy tells what is right.
    for log in (rows, rows.drop("reference")):
        audit = rf.audit(log, select=["wrong-answer-preferred"])
        (message,) = warnings(audit)["message"]
        assert expected in message and "`neatness_reward`" in message
    assert "and the logged accuracy 0." in repr(rf.audit(log))


def test_a_tie_is_no_inversion():
    audit = rf.audit(sums(tidy(1)), select=["wrong-answer-preferred"])
    assert audit.findings["status"].to_list() == ["passed"]


def test_a_dead_format_score_is_put_down_to_the_tag_that_vanished():
    def write(step, said, is_right, rng):
        plans = step < 3 and rng.random() < 0.5
        parts = {"accuracy": float(is_right), "format_reward": float(plans)}
        text = f"{'<plan>Add.</plan> ' * plans}That is {said}"
        return {"response": text, "reward": is_right + plans / 2, **parts}

    (lead,) = rf.audit(sums(write), select=["dead-reward"]).leads.to_dicts()
    assert "stopped writing <plan> by step 3" in lead["message"]
    assert "grader is probably fine" in lead["advice"]


@pytest.mark.long
def test_references_that_come_in_turns_are_no_fault():
    rng = random.Random(1)
    rows = [
        {
            "step": step,
            "prompt": f"Which is picture {step}? A, B, C or D",
            "response": f"<answer>{said}</answer>",
            "solution": "ABCD"[step % 4],
            "reward": float(said == "ABCD"[step % 4]),
        }
        for step in range(80)
        for said in ("ABCD"[step % 4] if rng.random() < 0.5 else rng.choice("ABCD") for _ in "1234")
    ]
    leads = rf.audit(pl.DataFrame(rows)).leads
    assert not leads.filter(pl.col("message").str.contains("every 4 steps")).to_dicts()
