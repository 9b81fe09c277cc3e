"""Files, epochs and restarts stay separate runs unless there is evidence that they are one."""

import random
import re
import shlex
from pathlib import Path

import polars as pl
import pytest
from logs import first_is_quick, write

import rlgroup_frames as rf


def rollouts(tag="", prompts="xy", size=4, **fields):
    return [
        {"question": f"Say {prompt}", "completion": f"{tag} {fields} {n}", "reward": n % 2} | fields
        for prompt in prompts
        for n in range(size)
    ]


def save(name, rows):
    write(Path("logs", f"{name}.jsonl"), rows)


def read_shape(**columns):
    """The number of runs, their total number of steps, and the set of group sizes."""
    groups = rf.read("logs", columns=columns).groups.collect()
    return groups["run_id"].n_unique(), groups.n_unique(["run_id", "step"]), {*groups["n_rollouts"]}


def try_offered_flags():
    """The audit must stop with a question. Returns the shape under each flag that it offers."""
    with pytest.raises(rf.RlgroupError) as error:
        rf.read("logs")
    offers = re.findall(r"(--column .*?)(?:; |\.$)", str(error.value))
    return [
        read_shape(**dict(f.split("=", 1) for f in shlex.split(flags)[1::2])) for flags in offers
    ]


@pytest.mark.parametrize(
    "names",
    first_is_quick(
        [
            ("gemma2", "gemma3"),
            ("llama-3.1", "llama-3.2"),
            ("arm_x", "arm_y"),
            ("dapo_k16_rank0", "dapo_k32_rank0"),
            ("clip_0.2", "clip_0.28"),
            ("out_2026-03-01", "out_2026-03-02"),
            ("epoch1", "epoch2"),
        ]
    ),
)
def test_files_that_cover_the_same_steps_are_separate_runs(names):
    for name in names:
        save(name, [row for step in (1, 2) for row in rollouts(name, step=step)])
    assert read_shape() == (2, 4, {4})


@pytest.mark.long
def test_a_models_number_before_the_word_step_is_no_step():
    for model in ("gemma2", "gemma3"):
        for step in (10, 20):
            save(f"{model}_step_{step}/out", rollouts((model, step)))
    assert read_shape() == (2, 4, {4})
    assert set(rf.read("logs").steps.collect()["step"]) == {10, 20}


def test_two_files_in_verls_layout_are_separate_runs():
    for name in ("base", "tuned"):
        save(name, [{"input": "Q", "output": f"{name} {n}", "score": n, "step": 1} for n in (0, 1)])
    assert sorted(rf.read("logs").groups.collect()["run_id"]) == ["base", "tuned"]


@pytest.mark.parametrize(
    "name",
    first_is_quick(
        [
            "m3_step{0}_rank{1}",
            "step{0}_ep{1}",
            "step{0}_batch{1}",
            "logWRITER{1}_step{0}",
            "step_{0}/gpu{1}",
            "step{0}-0000{1}-of-00002",
            "step{0}_worker{1}_20260301_12000{1}",
            "iter{0}_shard_{1}",
            "step{0}_9f2c41a{0}{1}",
        ]
    ),
)
def test_the_shards_of_a_step_are_one_run(name):
    for step in (1, 2):
        for shard in (0, 1):
            save(name.format(step, shard), rollouts((step, shard)))
    assert read_shape() == (1, 2, {8})


def test_files_whose_steps_follow_each_other_are_one_run():
    for name, steps in {"cp1": (1, 2), "cp2": (2, 3), "cp3": (4,)}.items():
        save(name, [row for step in steps for row in rollouts(prompts=[name], step=step)])
    assert read_shape() == (1, 4, {4})


@pytest.mark.parametrize(
    "name",
    first_is_quick(
        [
            "ep{}_step{}",
            "iter_{}/step_{}",
            "Round-{}-Update-{}",
            "trainEpoch{}_step{}",
            "SelfPlayRound{}_miniBatch{}",
        ]
    ),
)
@pytest.mark.parametrize(("second", "runs"), [((1, 2), 2), ((3, 4), 1)])
def test_the_inner_of_two_counters_is_the_step(name, second, runs):
    for epoch, steps in {1: (1, 2), 2: second}.items():
        for step in steps:
            save(name.format(epoch, step), rollouts((epoch, step)))
    assert read_shape() == (runs, 4, {4})
    assert sorted(rf.read("logs").steps.collect()["step"]) == sorted([1, 2, *second])


def test_ids_that_recur_from_step_to_step_name_launches():
    for launch in ("9f2c41ab", "de0c77fe"):
        for step in (1, 2):
            save(f"step{step}_{launch}", rollouts((launch, step)))
    assert read_shape() == (2, 4, {4})


def test_a_store_that_grows_by_an_epoch_equals_a_fresh_one():
    for epoch in (3, 4):
        for batch in (1, 2):
            save(f"epoch{epoch}_batch{batch}", rollouts((epoch, batch)))
        rf.audit("logs", out="store", select=["flat-groups"], report=False)
    grown, fresh = (rf.read(source).rollouts.collect() for source in ("store", "logs"))
    assert grown.equals(fresh)
    assert set(grown.select("run_id", "step").rows()) == {
        (run, step) for run in ("epoch3", "epoch4") for step in (1, 2)
    }


def test_numbered_files_with_the_same_groups_are_asked_about():
    for n in (1, 2):
        save(f"out_{n}_fp16", rollouts(n))
    assert try_offered_flags() == [(2, 2, {4}), (1, 2, {4}), (1, 1, {8})]


@pytest.mark.parametrize(("prompts", "size", "whole"), [(("ab", "cd"), 4, 4), (("ab", "ab"), 1, 2)])
def test_numbered_files_that_share_out_prompts_or_samples_are_one_run(prompts, size, whole):
    for n, own in enumerate(prompts):
        save(f"out_{n}", rollouts(n, own, size, step=7))
    assert read_shape() == (1, 1, {whole})


@pytest.mark.parametrize("field", first_is_quick(["Epoch", "round"]))
def test_steps_that_start_again_are_asked_about(field):
    places = [(0, 1), (0, 2), (0, 3), (1, 1)]
    save("log", [row for e, s in places for row in rollouts(step=s, **{field: e})])
    assert try_offered_flags() == [(2, 4, {4}), (1, 2, {4, 12}), (1, 3, {4, 8})]


def test_epochs_that_follow_each_other_are_one_run():
    places = [(0, 1), (0, 2), (1, 2), (1, 3)]
    save("log", [row for e, s in places for row in rollouts(prompts=[e], step=s, epoch=e)])
    assert read_shape() == (1, 3, {4})


@pytest.mark.parametrize("field", first_is_quick(["epoch", "tick"]))
def test_prompts_that_come_again_under_a_counter_are_asked_about(field):
    save("log", [row for n in range(3) for row in rollouts(**{field: n})])
    assert try_offered_flags() == [(1, 3, {4}), (1, 1, {12})]


@pytest.mark.parametrize("field", first_is_quick(["epoch", "attempt"]))
def test_a_counter_of_each_tasks_rollouts_is_no_step(field):
    save("log", [row for n in range(3) for row in rollouts(prompts="wxyz", size=1, **{field: n})])
    assert read_shape() == (1, 1, {3})
    assert "step=" not in repr(rf.read("logs"))


def test_groups_that_mix_models_are_asked_about():
    save("log", rollouts(policy="old") + rollouts(policy="new"))
    assert try_offered_flags() == [(2, 2, {4}), (1, 1, {8})]


@pytest.mark.long
@pytest.mark.parametrize(("field", "runs"), [("run", 4), ("Iter", 1)])
def test_a_counter_that_leaves_groups_of_one_is_asked_about(field, runs):
    rows = [row | {field: n % 4} for n, row in enumerate(rollouts(prompts="wxyz"))]
    random.Random(0).shuffle(rows)
    save("log", rows)
    assert try_offered_flags() == [(1, 1, {4}), (runs, 4, {1})]


@pytest.mark.parametrize("suffix", first_is_quick(["jsonl", "parquet"]))
@pytest.mark.parametrize("field", first_is_quick(["group", "problem_id"]))
@pytest.mark.parametrize(
    "question", first_is_quick(["Tell the SECRET {}", "SECRET+{}=", "SECRET是什么{}"])
)
def test_no_text_leaves_none_in_ids(suffix, field, question):
    prose = "a SECRET that is long"
    rows = [
        {field: question.format(n // 4) if n < 8 else "gsm8k/17", "reward": n % 2}
        | {
            "episode_id": f"{prose} {n}",
            "stop_reason": prose,
            "env": prose if n < 8 else "Math 500",
        }
        | ({"marks": {prose: 1}, "components": {prose: 1}} if suffix == "jsonl" else {})
        for n in range(12)
    ]
    path = Path(f"log.{suffix}")
    write(path, rows) if suffix == "jsonl" else pl.DataFrame(rows).write_parquet(path)
    run = rf.read(path, no_text=True)
    found = run.rollouts.collect()
    assert "SECRET" not in found.write_json()
    assert found.select("group_id", "data_source").row(-1) == ("gsm8k/17", "Math 500")
    assert run.groups.collect()["n_rollouts"].to_list() == [4, 4, 4]


@pytest.mark.long
def test_a_restart_of_one_model_leaves_the_other_alone():
    for name in ("gemma2", "gemma3"):
        save(name, [row for step in (1, 2) for row in rollouts(name, step=step)])
    rf.audit("logs", out="store", select=["flat-groups"], report=False)
    save("gemma3", rollouts("again", step=1))
    rf.audit("logs", out="store", select=["flat-groups"], report=False)
    runs = rf.read("store").rollouts.collect()["run_id"]
    assert dict(runs.value_counts().rows()) == {"gemma2": 16, "gemma3": 8, "gemma3~launch1": 16}
