"""TRL's completions, and its evaluations among them."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from logs import SAMPLES, as_json, finding, write
from sample_logs import FAULTS, OF_THE_LOG, alarms, audited, notes, pairs, rollouts, stored

import rlgroup_frames as rf


def test_a_trl_batch_logged_twice_counts_once_and_extras_are_no_rewards():
    run = rf.read(SAMPLES / "trl")
    rows = run.rollouts.collect()
    assert len(rows) == 16
    assert rows["reward"].null_count() == 1
    assert as_json(rf.audit(run))["runs"][0]["reward_weights"] == {
        "accuracy_reward": 1.0,
        "format_reward": 0.5,
    }
    assert "difficulty" in json.loads(rows["extra"][0])


def test_trl_messages_saved_as_json_text():
    message = json.dumps({"role": "assistant", "content": "4"})
    write(Path("a.jsonl"), [{"step": 1, "prompt": "q", "completion": [message], "advantage": 0.0}])
    assert rf.read("a.jsonl").rollouts.collect()["response"].to_list() == ["4"]


def assert_held_out(rows, count):
    is_held_out = rows["prompt"].str.starts_with("held out")
    assert is_held_out.sum() == count
    assert rows["split"].to_list() == ["validation" if held else "train" for held in is_held_out]


@pytest.mark.long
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
    rows = rollouts(FAULTS / name)
    assert len(rows) == total
    assert_held_out(rows, held_out)
    by_group = rows.group_by("split", "step", "group_id").agg(pl.col("prompt").n_unique())
    assert by_group["prompt"].to_list() == [1] * groups
    assert not alarms(audit) & OF_THE_LOG
    assert finding(audit, "summary-mismatch")["status"] == "passed"


@pytest.mark.long
def test_a_trainer_state_that_appears_and_grows_corrects_the_store(monkeypatch):
    # The logs must count as unchanged, however fresh they are.
    monkeypatch.setattr("rlgroup_frames._io.files._CLOCK_TICK_SECONDS", 0)
    shutil.copytree(FAULTS / "trl-eval-on-start/completions", "run/completions")
    state = json.loads((FAULTS / "trl-eval-on-start/trainer_state.json").read_text())

    with pytest.raises(rf.RlgroupError, match="look like evaluations that were logged as training"):
        stored("run")
    early = state | {"global_step": 1, "log_history": state["log_history"][:2]}
    write(Path("run/checkpoint-1/trainer_state.json"), [early])
    assert stored("run").filter(split="validation")["step"].to_list() == [0] * 8
    write(Path("run/trainer_state.json"), [state])
    assert_held_out(stored("run"), 24)
    Path("run/trainer_state.json").unlink()
    shutil.rmtree("run/checkpoint-1")
    assert_held_out(stored("run"), 24)


def test_evaluations_after_the_last_checkpoint_follow_its_schedule():
    shutil.copytree(FAULTS / "trl-eval-generations/completions", "run/completions")
    state = json.loads((FAULTS / "trl-eval-generations/trainer_state.json").read_text())
    early = state | {"global_step": 2, "log_history": state["log_history"][:3]}
    write(Path("run/checkpoint-2/trainer_state.json"), [early])
    assert_held_out(rollouts("run"), 18)


@pytest.mark.long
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
    assert rollouts("run").filter(split="validation")["response"].to_list() == list("efgh")


@pytest.mark.long
def test_a_summary_of_several_batches_is_not_held_against_the_last():
    audit = audited("trl-steps-per-generation")
    assert finding(audit, "summary-mismatch")["status"] == "skipped"
    assert not alarms(audit) & OF_THE_LOG


@pytest.mark.long
def test_the_closing_log_makes_no_gap():
    assert not alarms(audited("trl-default-logging-short")) & OF_THE_LOG


@pytest.mark.long
def test_an_overwritten_step_is_no_gap_but_a_lost_one_is():
    batch = pl.read_parquet(FAULTS / "trl-eval/completions/completions_00001.parquet")
    Path("run/completions").mkdir(parents=True)
    for step in {*range(1, 16)} - {8}:
        batch.with_columns(step=step, completion=pl.col("completion") + str(step)).write_parquet(
            f"run/completions/completions_{step:05}.parquet"
        )
    history = [{"step": n, "eval_runtime": 1, "eval_samples_per_second": 9} for n in (5, 10, 15)]
    write(Path("run/trainer_state.json"), [{"log_history": history}])
    audit = rf.audit("run", select=["missing-steps"])
    assert audit.evidence("missing-steps").lazy().collect()["step"].to_list() == [8]


@pytest.mark.long
def test_trl_problems_that_differ_by_an_image_are_not_one_prompt():
    audit = audited("trl-multimodal")
    rows = rollouts(FAULTS / "trl-multimodal")
    assert rows.group_by("step", "group_id").len()["len"].to_list() == [4] * 36
    assert rows["prompt_key"].count() == 0
    assert rows["prompt"][0].startswith("[system]\nBe brief.\n\n[user]\n[image ")
    assert rows["prompt"][0].endswith("]\nAdd the numbers in the picture.")
    assert "leaves out the images" in notes(audit)
    assert not alarms(audit) & OF_THE_LOG


@pytest.mark.long
@pytest.mark.parametrize(("interval", "is_noted"), [(10, True), (1, False)])
def test_steps_that_were_not_logged_are_noted(interval, is_noted):
    columns = ["prompt", "completion", "right", "advantage"]
    Path("completions").mkdir()
    for step in range(interval, 4 * interval, interval):
        batch = pl.DataFrame(pairs(f"a{step}", f"b{step}"), columns, orient="row")
        batch.with_columns(step=step).write_parquet(f"completions/completions_{step:05}.parquet")
    shown = " ".join(repr(rf.read("completions")).split())
    assert (f"one batch every {interval} steps" in shown) == is_noted
