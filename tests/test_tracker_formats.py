"""ms-swift, the tables of Weights & Biases and MLflow, and the recipe for a reward function."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
from logs import finding, flagged, write

import rlgroup_frames as rf

SAMPLES = Path(__file__).parent / "data/more-samples"
WANDB = "offline-run-20261225_1131"
# The format, the run's name, rollouts, groups and the mean reward. Each has three steps.
FIGURES = {
    "mlflow/log-table": ("table", "d50d5bf996af4046ac2ac424e31cb40b", 48, 12, 25 / 48),
    "mlflow/verl": ("verl-generations", "c7e430079cff4f788c7a0cc7aeb202ef", 48, 12, 25 / 48),
    "ms-swift/megatron": ("ms-swift", "megatron", 48, 12, 53 / 48),
    "ms-swift/ray": ("ms-swift", "ray", 48, 12, 19 / 48),
    "ms-swift/v0-run": ("ms-swift", "v0-run", 48, 12, 53 / 48),
    "wandb/ms-swift": ("ms-swift", f"{WANDB}11-msswift", 48, 12, 57 / 48),
    "wandb/openrlhf": ("openrlhf", f"{WANDB}13-openrlhf", 3, 3, 2 / 3),
    "wandb/trl": ("trl", f"{WANDB}09-trl", 48, 12, 57 / 48),
    "wandb/verl": ("verl-generations", f"{WANDB}12-verl", 12, 12, 7 / 12),
}
# (1 − ½) / (√½ + 1e-4), for the winner of a pair.
WINS = 0.70700679


@pytest.mark.parametrize("name", FIGURES)
def test_a_sample_gives_its_figures_with_no_flags(name):
    log_format, run_id, rollouts, groups, mean = FIGURES[name]
    run = rf.read(SAMPLES / name)
    rows = run.rollouts.collect()
    assert run.sql("select run_id, format from runs").rows() == [(run_id, log_format)]
    assert (len(rows), len(run.groups.collect())) == (rollouts, groups)
    assert rows["reward"].mean() == pytest.approx(mean)
    steps = {"ms-swift/megatron": {0, 1, 2}, "wandb/verl": {10, 20, 30}}.get(name, {1, 2, 3})
    assert set(rows["step"]) == steps
    assert set(rows["split"] == "validation") <= {name.endswith("verl"), None}
    assert run.rejects.collect().is_empty()


def test_ms_swift_fills_references_and_messages():
    run = rf.read(SAMPLES / "ms-swift/v0-run")
    assert run.rollouts.collect()["reference"][0] == "69"
    assert run.sql("select outcome from runs").item() == "MathAccuracy"
    messages = run.messages.collect()
    assert messages["role"].to_list() == ["user", "assistant"] * 48
    assert messages["text"][:2].to_list() == ["What is 13 + 56?", "It is 83.."]


def pairs(*prompts):
    """Two rollouts for each prompt: its text, completion, reward and advantage."""
    return [row for p in prompts for row in ([p, f"{p}!", 1.0, WINS], [p, f"{p}?", 0.0, -WINS])]


def line(step, rows, **more):
    columns = zip(
        ("prompt", "completion", "Right", "advantages"), zip(*rows, strict=True), strict=True
    )
    return {"step": [str(step)] * len(rows)} | dict(columns) | more


def table(counter, columns, rows, key="completions"):
    path = Path(f"wandb/run-1-abc/files/media/table/{key}_{counter}_{counter * 11:020x}.table.json")
    return write(path, [{"columns": columns, "data": rows}])


def trl_table(counter, step, rows):
    columns = ["step", "prompt", "completion", "Right", "advantage"]
    return table(counter, columns, [[step, *row] for row in rows])


def prompts(run, split):
    rows = run.rollouts.filter(split=split).sort("step", maintain_order=True).collect()
    return "".join(rows["prompt"])


# An evaluation of x at step 1 and of x, y and z at step 2, and then the closing call.
CALLS = [
    *[(1, pairs(*"abc")), (1, pairs(*"bcx"))],
    *[(2, pairs(*"def")), (2, pairs(*"xyz")), (2, pairs(*"xyz"))],
]


def test_ms_swift_evaluations_are_set_apart_also_as_the_log_grows():
    write(Path("run/completions.jsonl"), [line(*call) for call in CALLS[:3]])
    rf.audit("run", out="store", report=False)
    write(Path("run/completions.jsonl"), [line(*call) for call in CALLS[3:]], "a")
    rf.audit("run", out="store", report=False)
    for run in map(rf.read, ["store", "run"]):
        assert (prompts(run, "train"), prompts(run, "validation")) == ("aabbccddeeff", "xxxxyyzz")


def test_an_ms_swift_evaluation_between_logging_steps_is_found_in_the_trainer_state():
    write(Path("run/completions.jsonl"), [line(5, pairs(*"abc")), line(7, pairs(*"efx"))])
    history = [
        {"step": 5, "reward": 0.5},
        {"step": 7, "eval_runtime": 2, "eval_samples_per_second": 0.5},
    ]
    write(Path("run/checkpoint-7/trainer_state.json"), [{"log_history": history}])
    run = rf.read("run")
    assert (prompts(run, "train"), prompts(run, "validation")) == ("aabbcceeff", "xx")


def test_ms_swift_side_columns_are_no_rewards_and_a_ragged_line_is_rejected():
    good = line(1, pairs("a"), entropy=[0.3, 0.1], num_turns=[2, 1], solution=[7, 7])
    run = rf.read(write(Path("completions.jsonl"), [good, line(2, pairs("b"), Format=[1.0])]))
    rows = run.rollouts.select("reward", "n_turns", "reference").collect().rows()
    assert rows == [(1.0, 2, "7"), (0.0, 1, "7")]
    assert run.rejects.select("source_line", "reason").collect().rows() == [
        (2, "Format does not have one value for each row of the batch")
    ]


def test_a_column_of_ms_swift_can_be_named_as_the_reward():
    rows = rf.read(
        SAMPLES / "ms-swift/v0-run", columns={"reward": "MathAccuracy"}
    ).rollouts.collect()
    assert (len(rows), rows["reward"].sum()) == (48, 19)


def test_evaluations_among_wandb_tables_are_set_apart():
    # The counter passes 9, and step 3 logs the buffer again without having generated.
    for counter, call in enumerate([(0, pairs("w")), *CALLS, (3, pairs(*"xyz"))], 7):
        trl_table(counter, *call)
    run = rf.read("wandb")
    assert (prompts(run, "train"), prompts(run, "validation")) == ("aabbccddeeff", "wwxxxxyyzz")


def test_one_row_per_prompt_is_a_sample_and_no_fault():
    for step in range(1, 4):
        rows = pairs(*(f"{step}{letter}" for letter in "abcd"))
        trl_table(step, step, [rows[0], rows[3], rows[4], rows[7]])
    audit = rf.audit("wandb")
    assert rf.read("wandb").groups.collect()["n_rollouts"].to_list() == [1] * 12
    assert flagged(audit) == {}
    assert finding(audit, "flat-groups")["status"] == "skipped"


def test_tables_that_repeat_all_earlier_rows_count_once_as_they_arrive():
    rows = [[step, f"text {step}", 1.0] for step in (1, 2, 3)]
    for n in (1, 2, 3):
        table(n, ["global_step", "text", "reward"], rows[:n], "train/generated_samples")
        audit = rf.audit("wandb", out="store", report=False)
        assert rf.read("store").rollouts.collect()["step"].to_list() == [1, 2, 3][:n]
    assert flagged(audit) == {}


def test_home_made_wandb_tables_are_one_run_and_the_counter_is_no_step():
    for counter in (17, 23):
        table(counter, ["prompt", "response", "reward"], [["q", f"a{counter}", 1]], "rollouts")
    summary = {"reward": 0.5, "completions": {"_type": "table-file"}}
    write(Path("wandb/run-1-abc/files/wandb-summary.json"), [summary])
    rows = rf.read("wandb").rollouts.select("run_id", "step").collect().rows()
    assert rows == [("run-1-abc", None)] * 2


def test_the_recipe_for_a_reward_function_writes_a_log_that_audits():
    page = (Path(__file__).parents[1] / "docs/formats.md").read_text("utf-8")
    (recipe,) = re.findall(r"(?ms)^```python\n(.*?def log_rollouts.*?)^```", page)
    defined = {}
    exec(recipe, defined)

    def reward(n):
        prompt, answer = f"What is {n // 4} + 1?", str(n // 4 + 1)
        response = f" It is {answer if n % 4 else 99}."
        defined["log_rollouts"]([prompt + response], [prompt], [answer], [float(n % 4 > 0)], 4)

    # OpenRLHF scores each rollout alone, in a thread of its own.
    for _epoch in range(2):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(reward, range(24)))
    audit, run = rf.audit("rollouts"), rf.read("rollouts")
    assert run.groups.select("n_rollouts", "reward_mean").collect().rows() == [(4, 0.75)] * 12
    first = run.rollouts.filter(pl.col("reward") == 0, reference="1").collect()
    assert first.select("prompt", "response").rows() == [("What is 0 + 1?", " It is 99.")] * 2
    assert "error" not in flagged(audit).values()
