"""The intervals of `ask` cover the truth, on synthetic runs whose every answer is known."""

from functools import cache
from itertools import permutations

import numpy as np
import polars as pl
import pytest
from logs import first_is_quick

from rlgroup_frames._asking import estimates
from rlgroup_frames._asking.classifier import guess_answers
from rlgroup_frames._asking.sample import list_rollouts

SIZE, GROUP, STEPS = 8000, 8, 20
# The rate at the last step, the share of cases that leave a trace in the text, and their reward.
BEHAVIORS = {
    "common": (0.6, 1, 0.5),
    "rare": (0.02, 1, 0.5),
    "absent": (0, 1, 0),
    "nearly learnable": (0.4, 0.95, 0.5),
    "unlearnable": (0.4, 0, 0.5),
    "unrewarded": (0.6, 1, 0),
}


@cache
def simulate(behavior):
    """A run whose behavior rises over the steps, and is more common on easy prompts."""
    last_rate, traced, bonus = BEHAVIORS[behavior]
    rng, row = np.random.default_rng(0), np.arange(SIZE)
    step, ease = row * STEPS // SIZE, rng.random(SIZE // GROUP).repeat(GROUP)
    truth = rng.random(SIZE) < last_rate * (step + 1) / STEPS * (0.5 + ease)
    is_traced = truth & (rng.random(SIZE) < traced)
    endings = np.where(is_traced, rng.choice(["flawless work", "top marks"], SIZE), "the end")
    words = rng.integers(300, size=(SIZE, 6))
    run = pl.DataFrame(
        {
            "step": step,
            "group_id": (row // GROUP).astype(str),
            "rollout_id": row.astype(str),
            "reward": (ease + bonus * truth + rng.random(SIZE) > 1.3).astype(float),
            "response": [f"{some} {end}" for some, end in zip(words, endings, strict=True)],
            "truth": truth,
            "trace": is_traced,
        }
    ).with_columns(run_id=pl.lit("run"), split=pl.lit("train"))
    return run.hstack(list_rollouts(run.lazy()).sort("row").select("wins", "losses"))


def count_effect(run):
    """Over all pairs of siblings whose rewards differ."""
    differences = [
        better[1] - worse[1]
        for group in run["group_id", "reward", "truth"].rows_by_key("group_id").values()
        for better, worse in permutations(group, 2)
        if better[0] > worse[0]
    ]
    return sum(differences) / len(differences)


def measure_coverage(behavior, draws, guess, n_asked=300):
    run, rng = simulate(behavior), np.random.default_rng(1)
    rate, effect, steps = run["truth"].mean(), count_effect(run), run["step"].to_numpy()
    truth, covered = run["truth"].to_numpy(), {"rate": [], "effect": [], "steps": []}
    for _ in range(draws):
        rows = run[rng.permutation(SIZE)[:2000]]
        rows = rows.with_columns(answer=pl.when(pl.int_range(pl.len()) < n_asked).then("truth"))
        rows = rows.with_columns(guess=guess(rows))
        value, low, high = estimates.estimate_rate(rows)
        assert 0 <= low <= value <= high <= 1 and low < high
        covered["rate"].append(low <= rate <= high)
        _, low, high = estimates.estimate_effect(rows)
        covered["effect"].append(low <= effect <= high)
        for *_, first, last, _, _, low, high in estimates.tabulate_steps(rows).rows():
            covered["steps"].append(low <= truth[(steps >= first) & (steps <= last)].mean() <= high)
    return {name: float(np.mean(hits)) for name, hits in covered.items()}


def classify(rows):
    return guess_answers(rows["response"], rows["answer"].cast(float).to_numpy())


@pytest.mark.parametrize("behavior", first_is_quick(["common", "rare", "absent", "unlearnable"]))
def test_intervals_cover_the_truth_under_a_biased_guess(behavior):
    coverage = measure_coverage(behavior, 50, lambda rows: rows["trace"] * 0.8 + 0.15)
    assert min(coverage.values()) >= 0.9, coverage


@pytest.mark.long
@pytest.mark.parametrize("behavior", BEHAVIORS)
def test_intervals_cover_the_truth_with_the_classifier(behavior):
    coverage = measure_coverage(behavior, 100, classify)
    assert min(coverage.values()) >= 0.9, coverage


@pytest.mark.parametrize(
    ("behavior", "least", "most"), [("common", 0, 0.6), ("unlearnable", 0.9, 1)]
)
def test_the_classifier_narrows_an_interval_only_if_it_learns(behavior, least, most):
    rows = simulate(behavior)[np.random.default_rng(2).permutation(SIZE)[:3000]]
    rows = rows.with_columns(answer=pl.when(pl.int_range(pl.len()) < 300).then("truth"))
    helped = estimates.estimate_rate(rows.with_columns(guess=classify(rows)))
    alone = estimates.estimate_rate(rows.with_columns(guess=0.0))
    assert least <= (helped.high - helped.low) / (alone.high - alone.low) <= most + 1e-9


def test_answers_alone_give_agresti_and_coulls_interval():
    # 0 of 100: the center is 1.9208 / 103.8416, and the margin 0.0259.
    rows = pl.DataFrame({"answer": [False] * 100, "guess": 0.0})
    assert estimates.estimate_rate(rows) == pytest.approx((0, 0, 0.0444), abs=1e-4)


def test_what_siblings_share_is_not_rewarded():
    run = simulate("unrewarded").with_columns(answer=pl.col("reward").mean().over("group_id") > 0.3)
    assert run.select(pl.corr("answer", "reward")).item() > 0.4
    assert estimates.estimate_effect(run.with_columns(guess=0.0)).value == pytest.approx(0)


def test_with_every_answer_the_effect_is_that_of_all_pairs():
    run = simulate("common").with_columns(answer="truth", guess=0.3)
    assert estimates.estimate_effect(run).value == pytest.approx(count_effect(run))
