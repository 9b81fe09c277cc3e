"""Logs of TRL, verl and ms-swift that release 0.1.0 misread. All of them are synthetic."""

import json
import shutil
from functools import cache
from pathlib import Path

import polars as pl
import pytest
from logs import finding, flagged, read_lines, write

import rlgroup_frames as rf

FAULTS = Path(__file__).parent / "data/faults/trainers"
# What a misread log shows as.
OF_THE_LOG = {
    *("advantage-mismatch", "summary-mismatch", "missing-steps", "irregular-group-size"),
    *("mixed-prompt-group", "unreadable-lines", "replayed-prompts", "split-leakage"),
}


@cache
def audited(name):
    return rf.audit(FAULTS / name)


def rows_of(source):
    return rf.read(source).rollouts.collect()


def alarms(audit):
    return {name for name, severity in flagged(audit).items() if severity != "info"}


def notes(audit):
    return " ".join(note for run in json.loads(audit.to_json())["runs"] for note in run["caveats"])


def assert_held_out(rows, count):
    is_held_out = rows["prompt"].str.starts_with("held out")
    assert is_held_out.sum() == count
    assert rows["split"].to_list() == ["validation" if held else "train" for held in is_held_out]


@pytest.mark.parametrize(
    ("name", "total", "held_out", "groups"),
    [
        ("trl-eval", 96, 48, 24),
        ("trl-eval-on-start", 104, 24, 26),
        # Three whole batches of 4 groups, and three of 2½ groups and 6 held-out prompts.
        ("trl-eval-generations", 96, 18, 39),
    ],
)
def test_trl_evaluations_are_no_training(name, total, held_out, groups):
    audit = audited(name)
    rows = rows_of(FAULTS / name)
    assert len(rows) == total
    assert_held_out(rows, held_out)
    by_group = rows.group_by("split", "step", "group_id").agg(pl.col("prompt").n_unique())
    assert by_group["prompt"].to_list() == [1] * groups
    assert not alarms(audit) & OF_THE_LOG
    assert finding(audit, "summary-mismatch")["status"] == "passed"


def test_a_trainer_state_that_appears_and_grows_corrects_the_store(monkeypatch):
    # The logs must count as unchanged, however fresh they are.
    monkeypatch.setattr("rlgroup_frames._io.files._CLOCK_TICK_SECONDS", 0)
    shutil.copytree(FAULTS / "trl-eval-on-start/completions", "run/completions")
    state = json.loads((FAULTS / "trl-eval-on-start/trainer_state.json").read_text())

    def stored():
        rf.audit("run", out="store", report=False)
        return rows_of("store")

    with pytest.raises(rf.RlgroupError, match="as evaluations do, but the log marks none"):
        stored()
    early = state | {"global_step": 1, "log_history": state["log_history"][:2]}
    write(Path("run/checkpoint-1/trainer_state.json"), [early])
    assert stored().filter(split="validation")["step"].to_list() == [0] * 8
    write(Path("run/trainer_state.json"), [state])
    assert_held_out(stored(), 24)
    Path("run/trainer_state.json").unlink()
    shutil.rmtree("run/checkpoint-1")
    assert_held_out(stored(), 24)


def test_evaluations_after_the_last_checkpoint_follow_its_schedule():
    shutil.copytree(FAULTS / "trl-eval-generations/completions", "run/completions")
    state = json.loads((FAULTS / "trl-eval-generations/trainer_state.json").read_text())
    early = state | {"global_step": 2, "log_history": state["log_history"][:3]}
    write(Path("run/checkpoint-2/trainer_state.json"), [early])
    assert_held_out(rows_of("run"), 18)


def test_an_evaluation_of_pictures_is_found_by_its_means():
    right = [1.0, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0]
    Path("run/completions").mkdir(parents=True)
    batch = {"step": 5, "prompt": "<image>Count.", "completion": list("abcdefgh"), "right": right}
    advantages = [0.707, -0.707, -0.707, 0.707, 0.707, -0.707, 0.0, 0.0]
    pl.DataFrame(batch | {"advantage": advantages}).write_parquet(
        "run/completions/completions_00005.parquet"
    )
    timed = {"step": 5, "eval_runtime": 0.5, "eval_samples_per_second": 4.0}
    history = [timed | {"eval_rewards/right/mean": 0.75}]
    write(Path("run/trainer_state.json"), [{"log_history": history}])
    assert rows_of("run").filter(split="validation")["response"].to_list() == list("efgh")


def test_a_summary_of_several_batches_is_not_held_against_the_last():
    audit = audited("trl-steps-per-generation")
    assert finding(audit, "summary-mismatch")["status"] == "skipped"
    assert not alarms(audit) & OF_THE_LOG


def test_the_closing_log_makes_no_gap():
    assert not alarms(audited("trl-default-logging-short")) & OF_THE_LOG


def test_an_overwritten_step_is_no_gap_but_a_lost_one_is():
    batch = pl.read_parquet(FAULTS / "trl-eval/completions/completions_00001.parquet")
    Path("run/completions").mkdir(parents=True)
    for step in {*range(1, 16)} - {8}:
        batch.with_columns(step=step, completion=pl.col("completion") + str(step)).write_parquet(
            f"run/completions/completions_{step:05}.parquet"
        )
    history = [{"step": n, "eval_runtime": 1, "eval_samples_per_second": 9} for n in (5, 10, 15)]
    write(Path("run/trainer_state.json"), [{"log_history": history}])
    assert rf.audit("run").evidence("missing-steps").lazy().collect()["step"].to_list() == [8]


def test_trl_problems_that_differ_by_an_image_are_not_one_prompt():
    audit = audited("trl-multimodal")
    rows = rows_of(FAULTS / "trl-multimodal")
    assert rows.group_by("step", "group_id").len()["len"].to_list() == [4] * 36
    assert rows["prompt_key"].count() == 0
    assert rows["prompt"][0].startswith("[system]\nBe brief.\n\n[user]\n[image ")
    assert rows["prompt"][0].endswith("]\nAdd the numbers in the picture.")
    assert "leaves out the images" in notes(audit)
    assert not alarms(audit) & OF_THE_LOG


def test_verl_says_why_problems_that_differ_by_an_image_are_merged():
    assert "differ by an image" in notes(audited("verl-multimodal"))
    assert "image" not in notes(audited("verl-reward-extra"))


def test_a_verl_scorers_own_reward_key_does_not_make_validation():
    logged = [
        row for n in "123" for row in read_lines(FAULTS / f"verl-reward-extra/dumps/{n}.jsonl")
    ]
    rows = rows_of(FAULTS / "verl-reward-extra")
    assert set(rows["split"]) == {"train"}
    assert rows["reward"].to_list() == [row["score"] for row in logged]


def test_verl_validation_with_an_overlong_penalty_stays_validation():
    row = {"input": "q", "output": "a", "score": 1.0, "step": 0, "reward": 0.5}
    rows = rows_of(write(Path("dumps/0.jsonl"), [row | {"overlong_reward": -0.5}]))
    assert rows.select("split", "reward").rows() == [("validation", 0.5)]


def test_ms_swift_with_two_rewards_is_replayed_and_quiet():
    audit = audited("ms-swift-two-rewards")
    lines = read_lines(FAULTS / "ms-swift-two-rewards/completions.jsonl")
    totals = [
        a + b for line in lines for a, b in zip(line["MathAccuracy"], line["Format"], strict=True)
    ]
    assert rows_of(FAULTS / "ms-swift-two-rewards")["reward"].to_list() == totals
    assert finding(audit, "advantage-mismatch")["status"] == "passed"
    assert alarms(audit) == set()
