"""prime-rl's episodes and annotations."""

import shutil
from pathlib import Path

import polars as pl
import pytest
from logs import SAMPLES, finding, first_is_quick, read_lines, write
from sample_logs import FAULTS, rollouts, stored

import rlgroup_frames as rf

TRACES = "run/monitors/file/traces"


@pytest.mark.long
def test_prime_rl_all_and_effective_count_once():
    shutil.copytree(SAMPLES / "prime_rl", "run")
    train = Path("run/rollouts/step_1/train")
    shutil.copytree(train / "effective", train / "all")
    write(train / "effective/traces.jsonl", read_lines(train / "all/traces.jsonl")[:8])
    assert rf.read("run").rollouts.collect()["masked"].sort().to_list() == [False] * 8 + [True] * 4


def test_prime_rl_annotations_give_steps_and_advantages():
    rows = rollouts(FAULTS / "prime-rl-stream")
    notes = read_lines(FAULTS / "prime-rl-stream" / TRACES / "annotations/orch/00000.jsonl")
    told = [(n["trace_id"], n["info"]["ship"]["step"], n["info"]["advantage"]) for n in notes]
    trained = rows.filter(~pl.col("masked")).select("rollout_id", "step", "logged_advantage")
    assert (len(rows), set(rows["run_id"]), len(trained)) == (72, {"run"}, 64)
    assert sorted(trained.rows()) == sorted(told)


@pytest.mark.long
def test_prime_rl_newest_annotation_wins_in_a_later_audit():
    shutil.copytree(FAULTS / "prime-rl-stream/run", "run")
    notes = Path(TRACES, "annotations/orch/00000.jsonl")
    first = read_lines(notes)[0]
    stored("run")
    write(notes, [first | {"info": {"ship": {"step": 9}, "advantage": 7.0}}], "a")
    write(notes.with_name("00001.jsonl"), [first | {"info": {"advantage": 0.25}}])
    write(Path(TRACES, "annotations/trainer/00000.jsonl"), [first | {"info": {}}])
    rows = stored("run")
    updated = rows.filter(rollout_id=first["trace_id"])
    assert len(rows) == 72
    assert updated.select("step", "logged_advantage", "masked").rows() == [(9, 0.25, False)]


def episodes(rewards, advantages, name="easy"):
    """One group."""
    about = {"env": {"id": "sums", "name": name}, "group": {"id": name}, "task": {"key": name}}
    return [
        about
        | {
            "id": f"{name}{n}",
            "traces": [{"rewards": {"right": r}, "nodes": [{"sampled": True, "advantages": [a]}]}],
        }
        for n, (r, a) in enumerate(zip(rewards, advantages, strict=True))
    ]


def save_step(rows):
    write(Path("run/rollouts/step_1/train/effective/traces.jsonl"), rows)


def test_environments_of_one_kind_go_by_their_names():
    save_step(episodes([1], [0], "easy") + episodes([0], [0], "hard"))
    assert rollouts("run")["data_source"].to_list() == ["easy", "hard"]


@pytest.mark.parametrize("folder", first_is_quick(["token_exports/step_1", "renamed"]))
def test_exported_tokens_are_no_curves(folder):
    save_step(episodes([1, 0], [0.5, -0.5]))
    export = {"step": 1, "rank": 0, "micro_step": 0, "token_ids": [1, 2], "loss_mask": [0, 1]}
    write(Path("run", folder, "rank_0.jsonl"), [export])
    run = rf.read("run")
    assert (len(run.rollouts.collect()), len(run.metrics.collect())) == (2, 0)


@pytest.mark.long
@pytest.mark.parametrize(("penalty", "is_idle"), [(0.05, False), (1e-7, True)])
def test_flat_groups_under_a_length_penalty_are_trained_on(penalty, is_idle):
    save_step(episodes([1, 0], [0.5, -0.5]) + episodes([0.5, 0.5], [penalty, -penalty], "hard"))
    checks = ["flat-groups", "constant-reward-group"]
    audit = rf.audit("run", select=checks)
    for message in (finding(audit, check)["message"] for check in checks):
        assert ("gradient" in message, "reach 0.05" in message) == (is_idle, not is_idle)
