"""`mismatch` in Polars and in SQL."""

import math
import random

import duckdb
import oracle
import polars as pl
import pytest

import rlgroup_frames as rf
from rlgroup_frames.schema import TABLES

NAN, INF = math.nan, math.inf


def tokens(sampler, trainer, **columns):
    sides = {"sampler_logprob": sampler, "trainer_logprob": trainer}
    return pl.DataFrame({"rollout_id": "a", **sides, **columns})


EXAMPLE = tokens([-0.1, -0.5, -2.0, -4.0], [-0.1, -0.6, -1.8, -3.0])


def test_worked_example(engine):
    (found,) = engine("mismatch", EXAMPLE).to_dicts()
    expected = {"run_id": None, "split": None, "step": None, "n_rollouts": 1, "n_tokens": 4}
    expected |= {"k1": -0.275, "k3": 0.186, "mean_abs": 0.325, "ess": 0.899, "n_non_finite": 0}
    expected |= {"masked_token_share": 0.25, "masked_sequence_share": 1}
    assert found == pytest.approx(expected, abs=5e-4)


def test_bounds(engine):
    """The ratios are 1, 0.905, 1.221 and 2.718, and their product is 3.004."""
    (found,) = engine("mismatch", EXAMPLE, low=0.95, high=1.1, sequence_high=3.1).to_dicts()
    assert (found["masked_token_share"], found["masked_sequence_share"]) == (0.75, 0)
    assert found["ess"] == pytest.approx(4.105**2 / 4 / (1 + 0.905**2 + 2 * 1.1**2), abs=1e-4)


def test_only_finite_pairs_in_the_loss_count(engine):
    frame = tokens(
        [-1.0, -1.0, None, NAN, -INF, -1.0, NAN, -1.0],
        [-1.5, -9.0, -1.0, -1.0, -INF, -INF, -1.0, None],
        in_loss=[None, 0, 1, 1, 1, 1, 1, 1],
        step=[1, 1, 1, 1, 1, 1, 2, 3],
    )
    found = engine("mismatch", frame)["step", "n_rollouts", "n_tokens", "n_non_finite", "k1", "ess"]
    assert found.rows() == [(1, 1, 1, 3, 0.5, 1), (2, 0, 0, 1, None, None)]


def test_a_placeholder_leaves_the_results_finite(engine):
    (found,) = engine("mismatch", tokens([-9999.0], [-1.0])).to_dicts()
    assert (found["k1"], found["k3"]) == (-9998, pytest.approx(math.exp(80)))


def test_agrees_with_the_oracle(engine):
    rng, rows, expected = random.Random(0), [], []
    for step in range(3):
        rollouts = [[rng.gauss(0, 0.6) for _ in range(rng.randint(1, 9))] for _ in range(8)]
        expected.append(pytest.approx(oracle.mismatch(rollouts)))
        # Two groups number their rollouts alike.
        rows += [(step, n // 4, n % 4, -5.0, d - 5) for n, own in enumerate(rollouts) for d in own]
    rng.shuffle(rows)
    names = ["step", "group_id", "rollout_id", "sampler_logprob", "trainer_logprob"]
    found = engine("mismatch", pl.DataFrame(rows, names, orient="row"))
    assert found.drop("run_id", "split", "step", "n_non_finite").to_dicts() == expected


def test_no_rows_keep_the_published_types(engine):
    schema = dict(TABLES["mismatch"].schema)
    del schema["n_unpaired"]
    assert engine("mismatch", EXAMPLE.clear()).schema == schema


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (EXAMPLE.drop("trainer_logprob"), {}, "lacks trainer_logprob"),
        (EXAMPLE.with_columns(pl.concat_list("sampler_logprob")), {}, "must hold numbers"),
        (EXAMPLE.with_columns(global_step=1), {}, "Rename it to step"),
        (EXAMPLE, {"low": 3}, "low < high"),
    ],
)
def test_mistakes(engine, frame, options, message):
    with pytest.raises((rf.RlgroupError, duckdb.Error), match=message):
        engine("mismatch", frame, **options)
