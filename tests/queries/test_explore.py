"""What-if, the prompt list, comparisons and single groups."""

import csv
import json
import statistics
from collections import defaultdict
from pathlib import Path

import polars as pl
import pytest
from logs import RUNS, SAMPLES, call, changed, first_is_quick, reward, rlgroup, table, write

import rlgroup_frames as rf

PLAIN, SHAPED = RUNS / "trl-plain", RUNS / "trl-shaped"


def test_whatif_on_a_worked_example():
    rewards = {"mixed": [1, 0, 0, 0], "constant": [0.5] * 4, "wrong": [0] * 4, "alone": [1]}
    rows = [
        {"group_id": g, "reward": r, "response_tokens": 10} for g, rs in rewards.items() for r in rs
    ]
    options = (
        rf.read(write(Path("a.jsonl"), rows)).whatif().rows_by_key("name", named=True, unique=True)
    )

    def figures(name, *columns):
        return [options[name][column] for column in columns]

    kept = ["groups_kept", "dropped_generation", "critic_gap"]
    assert figures("dapo", *kept) == pytest.approx([2, 8 / 13, (0.25 + 1) / 2])
    assert figures("keep-interior", *kept) == pytest.approx([3, 4 / 13, (0.25 + 0.5 + 1) / 3])
    # verl gives a lone rollout its reward, and NeMo RL gives it 0.
    assert figures("nemo/dr-grpo", "sign_changes", "to_zero", "max_advantage") == [0, 1, 0.75]
    assert "estimates on fixed rollouts" in rlgroup("whatif", "a.jsonl").out


@pytest.mark.long
def test_whatif_filters_on_a_component():
    options = json.loads(rlgroup("whatif", SHAPED, "--metric", "accuracy", "--json").out)
    assert next(row["groups_kept"] for row in options if row["name"] == "dapo") == 108 - 32 - 7


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--group-size", "16"]])
def test_whatif_suggests_a_metric_only_where_the_reward_has_components(flags):
    rows = [{"group_id": n // 4, "reward": n % 3 / 2} for n in range(16)]
    plain = rlgroup("whatif", write(Path("plain.jsonl"), rows), *flags).out
    assert "reward with two values" in plain
    assert "--metric" not in plain
    rows = [row | {"components": {"solved": row["reward"] // 1}} for row in rows]
    assert "(solved)" in rlgroup("whatif", write(Path("parts.jsonl"), rows), *flags).out


@pytest.fixture
def history():
    solved = {"easy": [4, 4, 4], "=lucky()": [4, 0, 0], "hard": [0, 0, 0], "late": [1, 2, 4]}
    rows = [
        {
            "step": step,
            "task_id": task,
            "prompt": f"-{task}",
            "response": "12345",
            "reward": float(n < wins),
        }
        for task, series in solved.items()
        for step, wins in enumerate(series)
        for n in range(4)
    ]
    return write(Path("a.jsonl"), changed(rows, [16], reward=1.0))


def test_prompts_are_kept_retired_or_reviewed(history):
    decided = rf.read(history).curate()
    assert dict(decided.select("task_id", "decision").iter_rows()) == {
        "easy": "retire", "=lucky()": "review", "hard": "review", "late": "keep",
    }  # fmt: skip
    assert decided["prompt"].to_list() == [f"-{task}" for task in decided["task_id"]]


def test_the_backtest_knows_only_earlier_steps(history):
    # easy and lucky retire after step 0, for good. Lucky's mixed group at step 1 is lost.
    result = rf.read(history).backtest().row(0, named=True)
    assert (result["groups_skipped"], result["informative_lost"], result["n_informative"]) == (
        4,
        1,
        3,
    )
    assert result["generation_saved"] == pytest.approx(4 / 12)


@pytest.mark.long
def test_exports_are_exact_in_parquet_and_hold_no_formula_in_csv(history):
    for name in ("p.csv", "p.parquet"):
        rf.read(history).curate(out=name)
    assert "=lucky()" in pl.read_parquet("p.parquet")["task_id"]
    with open("p.csv", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert "'=lucky()" in cells
    assert not [cell for cell in cells if cell.startswith(("=", "-", "+", "@"))]


def accuracies(run):
    prompts = defaultdict(list)
    for path in (run / "completions").iterdir():
        for row in pl.read_parquet(path).iter_rows(named=True):
            prompts[json.dumps(row["prompt"])].append(row["accuracy"])
    return {prompt: statistics.mean(values) for prompt, values in prompts.items()}


@pytest.mark.long
def test_the_real_runs_compare_as_plain_python_says():
    a, b = accuracies(PLAIN), accuracies(SHAPED)
    gaps = [b[prompt] - a[prompt] for prompt in a]
    margin = 2.0244 * statistics.stdev(gaps) / 39**0.5  # Student's t for 38 degrees of freedom
    result = rf.compare(PLAIN, SHAPED)
    row = result.summary.filter(measure="pass_rate").row(0, named=True)
    mean = statistics.mean(gaps)
    assert [row["difference"], row["low"], row["high"]] == pytest.approx(
        [mean, mean - margin, mean + margin], abs=1e-6
    )
    assert (row["n_paired"], row["n_prompts_a"], row["n_prompts_b"]) == (39, 39, 39)
    assert abs(result.prompts["pass_rate_difference"][0]) == pytest.approx(max(map(abs, gaps)))
    assert "weighted differently" in " ".join(repr(result).split())


@pytest.mark.long
def test_a_run_does_not_differ_from_itself():
    summary = rf.compare(SHAPED, SHAPED).summary
    assert len(summary) >= 4
    assert summary.select("difference", "low", "high").unique().rows() == [(0, 0, 0)]


@pytest.mark.long
def test_step_ranges_compare(history):
    document = json.loads(rlgroup("compare", "a.jsonl@0", "a.jsonl@1-2", "--json").out)
    assert document["summary"][0]["difference"] == pytest.approx((0 - 7 / 8 + 0 + 0.5) / 4)
    assert document["prompts"][0]["task_id"] == "=lucky()"
    assert "has no step in 7-9" in rlgroup("compare", "a.jsonl@0", "a.jsonl@7-9").err
    assert "share no prompt" in rlgroup("compare", "a.jsonl", PLAIN).err


def test_show_marks_deduplicated_calls():
    write(Path("a.jsonl"), [call([1]), call([1]), call([2], []), reward(1)])
    words = rlgroup("show", "a.jsonl", "r").words
    assert "Call 0 deduplicated: Call 1 kept: Call 2 kept, not trainable" in words
    assert "deduplicated" in rf.read("a.jsonl").show()._repr_html_()


@pytest.mark.long
def test_show_asks_when_a_name_fits_several_groups():
    write(Path("a.jsonl"), table(2))
    assert "Choose its step: 1, 2" in rlgroup("show", "a.jsonl", "g1").err
    words = rlgroup("show", "a.jsonl", "g1", "--step", "2").words
    assert words.count("secret answer 2.1.") == 4
    assert "reward 1; advantage 0.866" in words


@pytest.mark.parametrize(
    "name", first_is_quick(["reward", "signal", "pass_rates", "lengths", "prompts", "advantages"])
)
def test_charts_are_altair_objects_of_aggregated_data(name):
    chart = rf.read(SHAPED).chart(name)
    assert type(chart).__module__.startswith("altair")
    (rows,) = chart.to_dict()["datasets"].values()
    assert 1 < len(rows) < 200


@pytest.mark.long
def test_chart_figures():
    run = rf.read(PLAIN)
    (rates,) = run.chart("pass_rates").to_dict()["datasets"].values()
    assert [rates[0], rates[-1]] == [{"pass_rate": 0, "groups": 33}, {"pass_rate": 1, "groups": 6}]
    with pytest.raises(rf.RlgroupError, match="needs logged advantages"):
        rf.read(SAMPLES / "verifiers").chart("advantages")


@pytest.mark.long
@pytest.mark.parametrize("scores", [(3, 9), (0, 0.9)])
def test_scores_that_never_cross_the_threshold_decide_nothing(scores):
    rows = [
        row | {"prompt": row["group_id"], "reward": scores[int(row["reward"])]} for row in table(3)
    ]
    run = rf.read(write(Path("a.jsonl"), rows))
    assert (set(run.curate()["decision"]), run.backtest()["groups_skipped"][0]) == ({"keep"}, 0)
    assert "Set --success-threshold" in rlgroup("prompts", "a.jsonl").words


def judged(right_of_four, **fields):
    """A prompt for each number of right answers, under a judge that gives about 0.9 and 0.1."""
    return [
        {
            "task_id": f"t{task}",
            "response": f"The answer is {7 if n < right else 8}.",
            "reference": "7",
            "reward": (0.88 if n < right else 0.1) + n / 100,
            "step": step,
            **fields,
        }
        for step in (1, 2)
        for task, right in enumerate(right_of_four)
        for n in range(4)
    ]


@pytest.mark.long
def test_a_judges_scores_are_held_to_the_users_threshold():
    rows = changed(judged([4, 2, 0]), [4], reward=1.0)
    log = write(Path("a.jsonl"), rows)
    assert rf.read(log).curate()["decision"].to_list() == ["keep"] * 3
    assert "Set --success-threshold" in rlgroup("prompts", log).words
    run = rf.read(log, success_threshold=0.5)
    assert run.curate()["decision"].to_list() == ["retire", "keep", "review"]
    assert run.backtest()["groups_skipped"][0] == 1
    assert "Set --success" not in rlgroup("prompts", log, "--success-threshold", 0.5).words


def scaled(wrong, right, **fields):
    """Prompts that are solved 4, 2 and 0 times in four, and one that is in turn 4 and 0 times."""
    rows = judged([4, 2, 0], **fields) + [
        row | {"task_id": "t3"} for row in judged([4], **fields)[:4] + judged([0], **fields)[4:]
    ]
    return [row | {"reward": right if "7" in row["response"] else wrong} for row in rows]


@pytest.mark.long
@pytest.mark.parametrize("scale", [(1, 5), (2, 9), (5, 100)])
@pytest.mark.parametrize("reference", ["7", None])
def test_low_marks_on_a_wide_scale_neither_retire_nor_blame_the_grader(scale, reference):
    log = write(Path("a.jsonl"), scaled(*scale, reference=reference))
    decided = rf.read(log).curate()
    assert decided["decision"].to_list() == ["retire", "keep", "keep", "keep"]
    assert decided["n_doubtful"].sum() == 0
    assert rf.read(log).backtest()["groups_skipped"][0] == 2  # t0 and t3, in the second step
    assert "Set --success-threshold" in rlgroup("prompts", log).words


@pytest.mark.long
@pytest.mark.parametrize("field", ["run_id", "data_source"])
def test_each_run_and_source_may_have_its_own_scale(field):
    wide = [row | {"task_id": "w" + row["task_id"]} for row in scaled(2, 9, **{field: "wide"})]
    run = rf.read(write(Path("a.jsonl"), scaled(0, 1, **{field: "plain"}) + wide))
    assert sorted(run.curate().filter(decision="retire")["task_id"]) == ["t0", "wt0"]


@pytest.mark.long
def test_the_latest_groups_are_those_of_each_run():
    def drawn(run, step, reward):
        return [{"run_id": run, "task_id": "t", "step": step, "reward": reward}] * 4

    rows = drawn("long", 1, 0) + drawn("long", 90, 1) + drawn("short", 1, 1) + drawn("short", 2, 0)
    decided = rf.read(write(Path("a.jsonl"), rows)).curate(last=1)
    assert decided.select("n_scored", "pass_rate").rows() == [(8, 0.5)]


def test_without_steps_no_group_is_the_latest():
    rows = [{"task_id": "t", "group_id": n // 4, "reward": n // 4} for n in range(8)]
    with pytest.raises(rf.RlgroupError, match="latest groups are unknown"):
        rf.read(write(Path("a.jsonl"), rows)).curate(last=1)


def test_a_prompt_with_unrewarded_right_answers_is_not_called_unsolved():
    rows = [
        row | {"reward": float(row["reward"] > 0.5 and row["task_id"] != "t2")}
        for row in judged([3, 3, 1])
    ]
    last = rf.read(pl.DataFrame(rows)).curate().row(2, named=True)
    assert (last["decision"], last["reason"]) == (
        "review",
        "2 of 8 rollouts are right, but none passed",
    )


@pytest.mark.long
def test_prompts_cautions_against_another_runs_dataset_and_points_to_the_audits_options():
    log = write(Path("a.jsonl"), judged([4, 2, 1, 1, 1]))
    write(Path("other.jsonl"), [{"task_id": name} for name in ("t0", "x", "y", "z")])
    assert "Is it this run's dataset?" in rlgroup("prompts", log, "--dataset", "other.jsonl").words
    write(log, [{"prompt": "p", "points": 1}])
    assert "is an option of `rlgroup audit" in rlgroup("prompts", log).err
    assert "is an option of" not in rlgroup("audit", log).err


@pytest.mark.long
def test_show_looks_in_one_data_source():
    rows = changed(table(groups=2), range(4), data_source="sums")
    path = write(Path("log.jsonl"), changed(rows, range(4, 8), data_source="code"))
    assert "source sums)" in rlgroup("show", path).words
    assert "source code)" in rlgroup("show", path, "--source", "code").words
    assert "There are: sums, code." in rlgroup("show", path, "--source", "maths").err
