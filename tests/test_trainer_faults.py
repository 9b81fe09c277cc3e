"""What current trainers write. The logs are synthetic, in the shapes of upstream's writers."""

import runpy
import shutil
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import oracle
import polars as pl
import pytest
from logs import ROOT, flagged, read_lines, write

import rlgroup_frames as rf

LOGS = ROOT / "tests/data/faults/trainers"
TRACES = "run/monitors/file/traces"


def rollouts(path):
    run = rf.read(LOGS / path)
    assert run.rejects.collect().is_empty()
    return run.rollouts.collect()


def sizes(rows):
    return Counter(rows.group_by("split", "step", "group_id").len()["len"])


def test_prime_rl_annotations_give_steps_and_advantages():
    rows = rollouts("prime-rl-stream")
    notes = read_lines(LOGS / "prime-rl-stream" / TRACES / "annotations/orch/00000.jsonl")
    told = [(n["trace_id"], n["info"]["ship"]["step"], n["info"]["advantage"]) for n in notes]
    trained = rows.filter(~pl.col("masked")).select("rollout_id", "step", "logged_advantage")
    assert (len(rows), set(rows["run_id"]), len(trained)) == (72, {"run"}, 64)
    assert sorted(trained.rows()) == sorted(told)


def test_prime_rl_newest_annotation_wins_in_a_later_audit():
    shutil.copytree(LOGS / "prime-rl-stream/run", "run")
    notes = Path(TRACES, "annotations/orch/00000.jsonl")
    first = read_lines(notes)[0]
    rf.audit("run", out="store", report=False)
    write(notes, [first | {"info": {"ship": {"step": 9}, "advantage": 7.0}}], "a")
    write(notes.with_name("00001.jsonl"), [first | {"info": {"advantage": 0.25}}])
    write(Path(TRACES, "annotations/trainer/00000.jsonl"), [first | {"info": {}}])
    rf.audit("run", out="store", report=False)
    rows = rf.read("store").rollouts.collect()
    updated = rows.filter(rollout_id=first["trace_id"])
    assert len(rows) == 72
    assert updated.select("step", "logged_advantage", "masked").rows() == [(9, 0.25, False)]


def test_slime_segments_are_one_rollout():
    rows = rollouts("slime-segments")
    assert (len(rows), rows["n_turns"].sum(), sizes(rows)) == (72, 158, {4: 18})
    assert rows["reward"].mean() == pytest.approx(0.403, abs=5e-4)


@pytest.mark.parametrize(
    ("log", "check"),
    [("slime-segments", "turn-limit"), ("nemo-rl-single-controller", "truncated-responses")],
)
def test_no_limit_is_guessed_where_nothing_was_cut(log, check):
    assert check not in flagged(rf.audit(LOGS / log, select=[check]))


def test_slime_train_data_gives_advantages():
    rows = rollouts("slime-dump-details")
    assert sizes(rows) == {4: 18}
    for _, group in rows.group_by("step", "group_id"):
        expected = oracle.grpo(group["reward"].to_list())
        assert group["logged_advantage"].to_list() == pytest.approx(expected, abs=1e-3)


def test_slime_reward_in_a_tensor():
    rows = rollouts("slime-tensor-reward")
    said = rows["response"].str.extract(r"(\d+)")
    assert len(rows) == 72
    assert rows["reward"].to_list() == (said == rows["reference"]).cast(float).to_list()


def test_slime_pictures_keep_problems_apart():
    rows = rollouts("slime-multimodal")
    assert sizes(rows) == {4: 24}
    assert rows.group_by("step", "group_id").agg(pl.n_unique("prompt_key"))["prompt_key"].max() == 1


def test_miles_adapter():
    rows = rollouts("miles-adapter")
    assert (set(sizes(rows)), rows["data_source"][0]) == ({4}, "a")
    assert rows["reward"].to_list()[:4] == [0, 1, 0, 0]


def test_miles_side_files_do_not_count():
    rows = rollouts(ROOT / "tests/data/more-samples/miles/dump")
    assert (sizes(rows), rows["step"].n_unique(), rows["reward"].mean()) == ({4: 12}, 3, 0.5)


def test_skyrl_turns_are_one_rollout():
    rows = rollouts("skyrl-step-wise")
    assert (len(rows), rows["reward"].mean(), set(rows["n_turns"])) == (16, 0.375, {2})


def test_skyrl_default_does_not_divide():
    rows = rf.read(LOGS / "skyrl-default-estimator").advantages.collect()
    centred = rows.select(pl.col("reward") - pl.col("reward").mean().over("group_id"))
    assert set(rows["estimator"]) == {"skyrl/dr-grpo"}
    assert rows["advantage"].to_list() == pytest.approx(centred["reward"].to_list())


def test_nemo_gym_masked_rows_are_no_measurement():
    rows = rollouts("nemo-gym-masked")
    assert rows["reward"].mean() == pytest.approx(0.611, abs=5e-4)
    assert rows.filter("masked")["status"].to_list() == ["error"] * 6


def test_nemo_gym_collections_stay_apart():
    rows = rollouts("nemo-gym-two-files")
    assert (sizes(rows), rows["task_id"].n_unique()) == ({4: 12}, 12)


def test_nemo_rl_sample_ids_name_the_groups():
    assert sizes(rollouts("nemo-rl-single-controller")) == {4: 18}


def test_verifiers_limits_truncate():
    rows = rollouts("verifiers-truncation")
    assert (len(rows), (rows["finish_reason"] == "length").sum()) == (32, 14)


def test_atropos_whole_sequences_are_cut():
    rows = rollouts("atropos-serve-messages")
    assert rows["prompt_key"].n_unique() == rows["prompt"].n_unique() == 8
    assert rows["prompt"].str.contains(r"^What is \d+ \+ \d+\?$").all()
    assert rows["response_chars"].to_list() == rows["response_tokens"].to_list()


def test_the_hook_archives_a_carried_over_group_under_the_step_that_trains_it(monkeypatch):
    stand_in = SimpleNamespace(AgentLightningSyncClient=None, RolloutHooks=object)
    for name in ("agentlightning", "agentlightning.client", "agentlightning.hooks"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    monkeypatch.setenv("RLGROUP_ARCHIVE", "rollouts.jsonl")
    hook = runpy.run_path(str(ROOT / "rlgroup_frames/hooks/agent_lightning.py"))["Archive"]()

    def finish(self, enqueued_rollout, line):
        record = line["rollout"] | {"metadata": {}}
        rollout = SimpleNamespace(rollout_id=record["rollout_id"], model_dump=lambda mode: record)
        events = [SimpleNamespace(model_dump=event.copy) for event in line["events"]]
        hook.on_succeeded(rollout, {"0": events}, None)

    # The step of the manager that made each recorded call.
    steps = [1] * 11 + [2] * 11 + [3] * 8
    lines = read_lines(LOGS / "agent-lightning-async-carry-over/rollouts.jsonl")
    for step, line in zip(steps, lines, strict=True):
        name, known = line["rollout"]["rollout_id"], line["rollout"]["metadata"]
        entry = SimpleNamespace(rollout_id=name, step=known["step"], data_id=known["group_id"])
        finish(SimpleNamespace(client=None, _step=step), entry, line)
    assert Counter(rf.read("rollouts.jsonl").rollouts.collect()["step"]) == {1: 8, 2: 8, 3: 8}
