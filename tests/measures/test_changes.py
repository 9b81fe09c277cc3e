"""Series, abrupt changes and their causes, on synthetic runs."""

import json
import random
import re
import statistics

import calibration
import oracle
import polars as pl
import pytest
from logs import changed, finding, flagged, only, rlgroup, table, write
from writers import drawn, sums

import rlgroup_frames as rf


def events(rows):
    changes = rf.read(pl.DataFrame(rows, infer_schema_length=None)).changes.collect()
    return changes.select("step", "cause").unique(maintain_order=True).rows()


def drop(step, _):
    return 0.7 if step < 20 else 0.25


def test_series_equal_plain_means():
    rows = sums(steps=3, sources=["a", "a", "b"], groups=7)
    series = rf.read(pl.DataFrame(rows)).series.collect()
    for source in (None, "a", "b"):
        for step in (1, 2, 3):
            own = [r for r in rows if r["step"] == step and source in (None, r["data_source"])]
            groups = oracle.bucket(own, lambda n, row: row["prompt"]).values()
            means = [statistics.mean(row["reward"] for row in group) for group in groups]
            expected = {
                "reward": statistics.mean(means),
                "right_answers": statistics.mean(
                    f"{{{r['reference']}}}" in r["response"] for r in own
                ),
                "length": statistics.mean(len(row["response"]) for row in own),
                "flat_share": statistics.mean(mean in (0, 1) for mean in means),
            } | ({"batch_share": len(means) / 7} if source else {})
            found = series.filter(pl.col("data_source").eq_missing(source), step=step)
            values = dict(found.select("metric", "value").iter_rows())
            assert {name: values[name] for name in expected} == pytest.approx(expected)
            assert found.filter(metric="reward")["std"][0] == pytest.approx(statistics.stdev(means))


def test_step_stats_by_source(engine):
    rows = pl.DataFrame(sums(steps=2, sources=["a", "b"]), infer_schema_length=None)
    rows = rows.with_columns(group_id="prompt")
    found = engine("step_stats", rows, by_source=True)
    assert found.columns[:4] == ["run_id", "split", "step", "data_source"]
    for step, source, mean in found.select("step", "data_source", "reward_mean").iter_rows():
        assert mean == pytest.approx(rows.filter(step=step, data_source=source)["reward"].mean())
    assert len(found) == 4
    assert "data_source" not in engine("step_stats", rows)


def test_a_drop_with_nothing_to_show_for_it_is_unknown():
    rows = drawn(36, 24, drop)
    change = rf.read(pl.DataFrame(rows)).changes.collect().row(0, named=True)
    before, after = (
        statistics.mean(r["reward"] for r in rows if low <= r["step"] < low + 10)
        for low in (10, 20)
    )
    assert (change["step"], change["cause"], change["metric"]) == (20, "unknown", "reward")
    assert (change["before"], change["after"]) == pytest.approx((before, after))
    assert change["low"] < -0.45 < change["high"]


def test_an_outage_and_its_end():
    rows = drawn(40, 16, lambda *_: 0.6, status="ok")
    for n, row in enumerate(rows):
        if 18 <= row["step"] < 24 and n % 3:
            row |= {"status": "error", "reward": 0.0}
    assert events(rows) == [(18, "environment"), (24, "environment")]
    found = only("sudden-change", pl.DataFrame(rows))
    assert (found["count"], found["onset_step"], found["trend"]) == (1, 18, "over")


def test_a_new_source_is_the_mix():
    rows = drawn(36, 24, lambda step, group: 0.1 if step >= 20 and group < 16 else 0.7)
    for n, row in enumerate(rows):
        row["data_source"] = "proofs" if row["step"] >= 20 and n // 4 % 24 < 16 else "sums"
    run = rf.read(pl.DataFrame(rows))
    change = run.changes.collect().row(0, named=True)
    assert (change["step"], change["cause"]) == (20, "mix")
    assert (change["mix_part"], change["within_part"]) == pytest.approx((-0.4, 0), abs=0.05)
    assert flagged(rf.audit(run, select=["sudden-change"]))["sudden-change"] == "info"


@pytest.mark.long
def test_other_prompts_are_the_mix_without_any_source():
    rows = drawn(36, 24, drop)
    worded = [
        r | {"prompt": ("Prove " if r["step"] >= 20 else "Solve ") + r["prompt"]} for r in rows
    ]
    assert events([row | {"response": "So."} for row in worded]) == [(20, "mix")]


@pytest.mark.long
def test_known_hard_prompts_are_the_mix():
    rng, rows = random.Random(0), []
    for step in range(1, 37):
        for task in rng.sample(range(60) if step < 20 else range(30), 24):
            rate = 0.1 if task < 30 else 0.9
            rows += [
                {"step": step, "task_id": task, "reward": float(rng.random() < rate)}
                for _ in "1234"
            ]
    assert events(rows) == [(20, "mix")]


def test_the_same_answers_graded_differently_without_references():
    rng, rows = random.Random(0), []
    for step in range(1, 37):
        for task in rng.sample(range(40), 24):
            for said in rng.choices(["yes it is", "no it is not"], [3, 1], k=4):
                paid = said[0] == "y" and (step < 20 or task % 3 == 0)
                rows.append(
                    {"step": step, "task_id": task, "response": said, "reward": float(paid)}
                )
    assert events(rows) == [(20, "grader")]


def test_a_policy_that_starts_to_refuse():
    rows = sums(steps=36, groups=16)
    for n, row in enumerate(rows):
        if row["step"] >= 20 and n % 8:
            row |= {
                "response": "I am sorry, but I cannot help with arithmetic today.",
                "reward": 0.0,
            }
    change = rf.read(pl.DataFrame(rows)).changes.collect().row(0, named=True)
    assert (change["step"], change["cause"]) == (20, "policy")
    assert "I cannot help with arithmetic today" in change["evidence"]
    assert ("sorry" in change["example_before"], "sorry" in change["example_after"]) == (
        False,
        True,
    )


@pytest.mark.long
def test_healthy_runs_have_no_harmful_change():
    assert calibration.false_changes(runs=16) == 0


@pytest.mark.long
@pytest.mark.parametrize(("groups", "size", "runs", "least"), [(12, 0.3, 10, 9), (64, 0.14, 4, 4)])
def test_the_smallest_drop_that_is_found_nine_times_in_ten(groups, size, runs, least):
    assert calibration.found_drops(groups, size, runs) >= least


@pytest.mark.long
def test_the_command_tells_the_story_and_compares_any_step(tmp_path):
    log = write(tmp_path / "log.jsonl", drawn(36, 24, drop))
    assert "Step 20 Cause: unknown" in rlgroup("changes", log).words
    assert json.loads(rlgroup("changes", log, "--json").out)[0]["step"] == 20
    assert re.search(r"\n +reward .* to -\S+ +yes\n", rlgroup("changes", log).out)
    calm = rlgroup("changes", log, "--around", 8).out
    assert ("Nothing shifted" in calm, "abrupt" in calm) == (True, False)
    assert "Steps go from 1 to 36" in rlgroup("changes", log, "--around", 1).err
    assert "--around" in rlgroup("compare", f"{log}@1-19", f"{log}@20-36").err


@pytest.mark.parametrize(
    ("rate", "onset", "trend"),
    [
        (lambda step: 0.3 if step >= 40 else 0.01, 40, "steady"),
        pytest.param(
            lambda step: 0.3 if 20 <= step < 30 else 0.0, 20, "over", marks=pytest.mark.long
        ),
        pytest.param(lambda step: max(0, step - 30) / 40, 33, "rising", marks=pytest.mark.long),
    ],
)
def test_a_finding_has_a_time_course(rate, onset, trend):
    rng, rows = random.Random(0), table(60, 32)
    changed(
        rows, [n for n, row in enumerate(rows) if rng.random() < rate(row["step"])], reward=None
    )
    found = finding(rf.audit(pl.DataFrame(rows), select=["missing-reward"]), "missing-reward")
    assert found["first_step"] == min(row["step"] for row in rows if row["reward"] is None)
    assert (found["onset_step"], found["trend"]) == (pytest.approx(onset, abs=2), trend)
    assert found["recent_rate"] == pytest.approx(rate(57.5), abs=0.05)


def test_compare_warns_about_runs_of_other_lengths():
    def run(steps, head_start):
        rows = [
            {"step": s, "task_id": t, "group_id": t, "data_source": t}
            for s in range(steps)
            for t in "ab"
        ]
        return pl.DataFrame(rows).with_columns(reward=pl.col("step") / 300 + head_start)

    result = rf.compare(run(300, 0), run(80, 0.1), by_source=True)
    assert result.summary["difference"][0] < 0
    assert "the reward differs by +0.1. Append @0-79" in result.warning
    assert result.warning[:40] in " ".join(repr(result).split())
    assert set(result.summary["data_source"]) == {None, "a", "b"}
    assert rf.compare(run(80, 0), run(80, 0.1)).warning is None


@pytest.mark.long
def test_a_new_reward_scale_is_info_and_no_inconsistency():
    rows = [
        {
            "step": step,
            "prompt": f"Question {task}",
            "response": f"The answer is {7 if n <= (task + step) % 3 else 8}.",
            "reference": "7",
        }
        for step in range(1, 25)
        for task in range(6)
        for n in range(4)
    ]
    for row in rows:
        # The mean reward stays where it was.
        right, wrong = (1.0, 0.0) if row["step"] <= 12 else (2.0, -1.0)
        row["reward"] = right if "7" in row["response"] else wrong
    audit = rf.audit(pl.DataFrame(rows), select=["sudden-change", "inconsistent-reward"])
    assert flagged(audit) == {"sudden-change": "info"}
    assert finding(audit, "sudden-change")["first_step"] == 13
