"""Replay on logs whose advantages come from plain Python."""

import random
import statistics
from pathlib import Path

import oracle
import polars as pl
import pytest
from logs import (
    RUNS,
    SAMPLES,
    as_json,
    changed,
    finding,
    first_is_quick,
    flagged,
    read_lines,
    rlgroup,
    table,
    with_advantages,
    write,
)

import rlgroup_frames as rf


def varied(steps=2, groups=8):
    rng = random.Random(0)
    return [row | {"reward": round(rng.random(), 3)} for row in table(steps, groups)]


def replayed(source, **settings):
    source = write(Path("run/log.jsonl"), source) if isinstance(source, list) else source
    audit = rf.audit(source, **settings)
    return audit, as_json(audit)["runs"][0]["replay"]


def replayed_alone(source):
    """Without the other checks, for tests that do not ask whether any of those fails."""
    return replayed(source, select=["advantage-mismatch"])


def centered(rewards):
    return [r - statistics.mean(rewards) for r in rewards]


FORMULAS = {
    "verl/grpo": oracle.grpo,
    "trl/grpo": lambda rewards: oracle.grpo(rewards, 1e-4),
    "nemo/grpo": oracle.leave_one_out,
    "verl/dr-grpo": centered,
    "verl/rloo": lambda rewards: [gap * 4 / 3 for gap in centered(rewards)],
    "prime-rl/maxrl": lambda rewards: [gap / statistics.mean(rewards) for gap in centered(rewards)],
}


@pytest.mark.parametrize("name", first_is_quick(FORMULAS))
def test_the_estimator_is_named_despite_a_faulty_group(name):
    estimator = FORMULAS[name]
    rows = changed(with_advantages(varied(), estimator), range(4), advantage=[0.9, 0.8, -0.3, 0.1])
    audit, replay = replayed_alone(rows)
    assert name in [replay["estimator"], *replay["ties"]]
    assert replay["max_abs_error"] < 1e-5
    assert audit.evidence("advantage-mismatch").select("step", "group_id").rows() == [(1, "g0")]


def second_step(key):
    return lambda n, row: (row["step"], key(n, row) if row["step"] == 2 else row["group_id"])


@pytest.mark.parametrize(
    ("cause", "count", "key"),
    [
        ("merged", 2, lambda n, row: row["group_id"].replace("g5", "g2")),
        ("split", 1, lambda n, row: row["group_id"] + "b" * (n in (38, 39))),
        ("batch", 8, lambda n, row: "all"),
    ],
)
def test_wrong_groupings_are_named(cause, count, key):
    audit, _ = replayed_alone(with_advantages(varied(3), key=second_step(key)))
    assert audit.evidence("advantage-mismatch")["cause"].to_list() == [cause] * count
    assert audit.failed


def test_tiled_prompts_normalized_as_blocks():
    tiled = sorted(varied(), key=lambda row: (row["step"], row["response"][-1]))
    audit, _ = replayed_alone(with_advantages(tiled, key=lambda n, _: (n // 4,)))
    assert audit.evidence("advantage-mismatch")["cause"].to_list() == ["blocks"] * 16


def test_rewards_detached_from_their_rows():
    rows = with_advantages(varied())
    changed(rows, range(4), reward=[row["reward"] for row in rows[:4]][::-1])
    evidence = replayed_alone(rows)[0].evidence("advantage-mismatch")
    assert evidence.select("group_id", "cause").rows() == [("g0", "detached")]


def test_a_critic_fits_nothing_and_is_no_error():
    rng = random.Random(1)
    audit, replay = replayed(
        [row | {"advantage": row["reward"] - rng.random()} for row in varied()]
    )
    assert replay["estimator"] is None
    assert finding(audit, "advantage-mismatch")["status"] == "skipped"
    assert not audit.failed


@pytest.mark.long
def test_clipping_is_no_mismatch():
    def clipped(rewards):
        return [max(-2.0, min(2.0, value)) for value in oracle.leave_one_out(rewards)]

    audit, replay = replayed_alone(with_advantages(varied(), clipped))
    assert (replay["estimator"], finding(audit, "advantage-mismatch")["status"]) == (
        "nemo/grpo",
        "passed",
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "weights", "error", "mean", "flat", "findings"),
    [
        (
            "trl-plain",
            {"accuracy": 1.0},
            1e-5,
            0.399306,
            39,
            {"truncated-responses"},
        ),
        (
            "trl-shaped",
            {"accuracy": 1.0, "brevity": 0.3},
            6.1e-4,
            0.215162,
            3,
            {"shaping-only-signal"},
        ),
    ],
)
def test_the_real_trl_runs(name, weights, error, mean, flat, findings):
    run = rf.read(RUNS / name)
    audit, replay = replayed(run)
    assert (replay["estimator"], replay["reward_weights"]) == ("trl/grpo", weights)
    assert replay["max_abs_error"] < error
    assert {check for check, level in flagged(audit).items() if level != "info"} == findings
    assert not audit.failed
    assert run.sql("select count(*), round(avg(reward), 6) from rollouts").row(0) == (864, mean)
    assert run.sql("select count(*), count_if(signal != 'mixed') from groups").row(0) == (108, flat)


@pytest.mark.parametrize(
    ("true", "found"),
    [
        ((2.0, 0.5), (1.0, 0.25)),
        pytest.param((1.0, 1.0), (1.0, 1.0), marks=pytest.mark.long),
        pytest.param((0.2, -1.0), (0.2, -1.0), marks=pytest.mark.long),
    ],
)
def test_trl_weights_are_recovered_and_extras_left_out(true, found):
    rng = random.Random(2)
    rows = [
        r | {"a": float(rng.random() < 0.5), "b": rng.random(), "seconds": rng.random()}
        for r in table(1, 12)
    ]
    rows = [row | {"reward": true[0] * row["a"] + true[1] * row["b"]} for row in rows]
    frame = pl.DataFrame(with_advantages(rows, lambda rewards: oracle.grpo(rewards, 1e-4)))
    frame.drop("reward", "group_id").rename({"response": "completion"}).write_parquet(
        "completions_00001.parquet"
    )
    audit, replay = replayed("completions_00001.parquet")
    assert replay["reward_weights"] == dict(zip("ab", found, strict=True))
    assert finding(audit, "advantage-mismatch")["status"] == "passed"
    assert "weights inferred" in " ".join(repr(audit).split())


@pytest.mark.long
def test_declared_weights_win():
    run = rf.read(RUNS / "trl-shaped", reward_weights={"accuracy": 2})
    assert set(run.rollouts.collect()["reward"]) == {0.0, 2.0}


@pytest.mark.long
def test_role_based_extraction_is_named():
    folder = SAMPLES / "nemo_rl/role_based_extraction"
    result = rlgroup("audit", folder, "--out", "out")
    assert result.status == 1
    assert "role-based prompt extraction" in result.words
    evidence = pl.read_parquet("out/evidence/advantage-mismatch.parquet").sort("source_line")
    assert evidence.select("source_line", "cause").rows() == [
        (9, "merged"),
        (13, "merged"),
        (17, "split"),
        (21, "split"),
    ]
    assert all(name[:8] in result.words for name in evidence["group_id"])
    assert evidence["wrong_signs"].sum() == 16
    assert rlgroup("audit", folder.with_name("length_based_extraction")).status == 0


def test_advantages_that_are_not_logged_are_labeled_recomputed():
    path = SAMPLES / "verl/legacy_val/0.jsonl"
    scores = [row["reward"] for row in read_lines(path)]
    rows = rf.read(path, estimator="verl/dr-grpo").advantages.collect()
    assert rows["advantage"].to_list() == pytest.approx(
        [a for n in (0, 4, 8) for a in centered(scores[n : n + 4])]
    )
    assert rows.select("estimator", "origin").unique().rows() == [("verl/dr-grpo", "recomputed")]


def population(rewards):
    return [gap / (statistics.pstdev(rewards) + 1e-8) for gap in centered(rewards)]


def old_nemo(rewards):
    others = [rewards[:n] + rewards[n + 1 :] for n in range(len(rewards))]
    return [
        (r - statistics.mean(o)) / (statistics.pstdev(o) or 1)
        for r, o in zip(rewards, others, strict=True)
    ]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "estimator"), [("numpy/grpo", population), ("nemo/grpo-population", old_nemo)]
)
def test_population_deviations(engine, name, estimator):
    rows = with_advantages(table(4, 8), estimator)
    computed = engine("advantages", pl.DataFrame(rows), name)["advantage"]
    assert computed.to_list() == pytest.approx([row["advantage"] for row in rows])
    audit, replay = replayed(rows)
    assert (replay["estimator"], audit.failed) == (name, False)


@pytest.mark.long
def test_an_unknown_normalization_is_no_fault():
    def by_range(rewards):
        return [gap / (0.5 if sum(rewards) == 2 else 0.3) for gap in centered(rewards)]

    audit, _ = replayed_alone(with_advantages(table(4, 8), by_range))
    assert finding(audit, "advantage-mismatch")["status"] == "skipped"


@pytest.mark.long
def test_an_undivided_advantage_has_no_wide_tolerance():
    rows = changed(with_advantages(table(4, 8), oracle.leave_one_out), [0], advantage=0.1)
    assert len(replayed_alone(rows)[0].evidence("advantage-mismatch")) == 1


@pytest.mark.long
def test_a_fault_in_most_steps_is_found_from_the_step_that_fits():
    rows = [
        r | {"advantage": -r["advantage"]} if r["step"] > 1 else r
        for r in with_advantages(varied(4))
    ]
    audit, _ = replayed_alone(rows)
    assert (audit.failed, finding(audit, "advantage-mismatch")["count"]) == (True, 24)


@pytest.mark.long
@pytest.mark.parametrize(("digits", "epsilon"), [(3, 1e-6), (2, 1e-6), (12, 1e-5)])
def test_rounded_logs_and_other_epsilons_fit(digits, epsilon):
    rng = random.Random(3)
    rows = [row | {"reward": rng.gauss(0.5, rng.choice([0.005, 0.2]))} for row in table(5, 16)]
    rows = with_advantages(rows, lambda rewards: oracle.grpo(rewards, epsilon))
    rows = [row | {k: round(row[k], digits) for k in ("reward", "advantage")} for row in rows]
    assert finding(replayed_alone(rows)[0], "advantage-mismatch")["status"] == "passed"
