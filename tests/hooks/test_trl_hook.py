"""`attach` in real TRL jobs on the CPU, with a tiny random model.

`RLGROUP_TRL_PYTHON` names the interpreter of an environment that has TRL. `.ci/run` builds one.
"""

import json
import os
import subprocess
from statistics import mean

import polars as pl
import pytest
from logs import ROOT, read_lines

import rlgroup_frames as rf

PYTHON = os.environ.get("RLGROUP_TRL_PYTHON")
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not PYTHON, reason="RLGROUP_TRL_PYTHON names no TRL environment"),
]
CREDENTIAL = "made-up-credential"
ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'examples'}",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "MY_API_KEY": CREDENTIAL,
}


def run_jobs(folder, jobs, ranks):
    processes = []
    try:
        for n, rank in enumerate(ranks):
            with open(folder / f"printed-{n}.txt", "w") as printed:
                command = [PYTHON, ROOT / "tests/scripts/trl_jobs.py", *jobs]
                options = {"cwd": folder, "env": os.environ | ENVIRONMENT | rank}
                processes.append(
                    subprocess.Popen(command, stdout=printed, stderr=printed, **options)
                )
        for n, process in enumerate(processes):
            assert process.wait(600) == 0, (folder / f"printed-{n}.txt").read_text()[-3000:]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return folder


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    jobs = ["plain", "resumed", "others", "example"]
    return run_jobs(tmp_path_factory.mktemp("alone"), jobs, [{}])


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"MASTER_ADDR": "127.0.0.1"}
    ranks = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    return run_jobs(tmp_path_factory.mktemp("pair"), ["plain", "resumed"], ranks)


@pytest.fixture(params=["alone", "pair"])
def job(request):
    """A folder of jobs, and their number of processes."""
    return request.getfixturevalue(request.param), 1 + (request.param == "pair")


def known(folder, name, rank=0):
    return json.loads((folder / f"{name}-{rank}.json").read_text())


def count_steps(run):
    counts = run.sql("select run_id, split, step, count(*) from rollouts group by all").rows()
    return {row[:3]: row[3] for row in counts}


def assert_replays(run):
    rows = run.advantages.filter(split="train").collect()
    assert set(rows["origin"]) == {"replayed"}
    assert rows["logged_advantage"].abs().max() > 0.1
    assert rows["advantage"].to_list() == pytest.approx(rows["logged_advantage"], abs=1e-4)


def test_a_run_is_captured_whole(job):
    folder, ranks = job
    run = rf.read(folder / "hooked")
    steps = {("launch1", "train", step): 12 * ranks for step in (1, 2, 3, 4)}
    assert count_steps(run) == steps | {("launch1", "validation", step): 8 for step in (2, 4)}
    rewarded = [
        text for rank in range(ranks) for text in known(folder, "hooked", rank)["responses"]
    ]
    rows = run.rollouts.collect()
    assert sorted(rows["response"].fill_null("")) == sorted(rewarded)
    groups = rows.group_by("split", "group_id").agg(pl.len(), pl.n_unique("prompt"))
    assert set(groups.drop("group_id").rows()) == {("train", 4 * ranks, 1), ("validation", 2, 1)}
    assert set(rows["split", "data_source"].rows()) == {("train", None), ("validation", "held_out")}
    assert set(run.components.collect()["name"]) == {"correct", "brief", "sometimes"}
    for prompt, reference, extra in (
        rows.filter(split="train").select("prompt", "reference", "extra").rows()
    ):
        assert int(reference) == int(prompt.split()[1]) + int(prompt.split()[3])
        assert json.loads(extra).keys() >= {"solution", "picture", "score", "first_token"}
    assert_replays(run)


def test_groups_span_ranks(pair):
    rows = rf.read(pair / "hooked").rollouts.collect()
    assert rows.group_by("group_id").agg(pl.n_unique("source_file"))["source_file"].max() == 2


def test_training_is_the_same_as_without_the_hook(job):
    folder, ranks = job
    for rank in range(ranks):
        bare, hooked = known(folder, "bare", rank), known(folder, "hooked", rank)
        for name in ("weights", "next_draws", "responses"):
            assert hooked[name] == bare[name]
        assert not hooked["has_polars"]


def test_figures_reach_the_trainers_log(job):
    folder, _ = job
    rows = [row for path in folder.glob("hooked/*/train*") for row in read_lines(path)]
    logged = [entry for entry in known(folder, "hooked")["log"] if "reward" in entry]
    assert [entry["step"] for entry in logged] == [2, 4]
    for entry in logged:
        own = [row for row in rows if 0 <= entry["step"] - row["step"] < 2]
        assert entry["reward"] == pytest.approx(mean(row["reward"] for row in own))
        assert entry["rlgroup/flat_groups"] == pytest.approx(entry["frac_reward_zero_std"])
        cut_off = mean(row["finish_reason"] == "length" for row in own)
        assert entry["rlgroup/cut_off"] == pytest.approx(cut_off)


def test_repeated_steps_are_neither_spliced_nor_lost(job):
    folder, ranks = job
    steps = {"launch1": (1, 2, 3, 4), "launch2": (4,), "launch3": (1, 2, 3)}
    expected = {(name, "train", step): 12 * ranks for name in steps for step in steps[name]}
    assert count_steps(rf.read(folder / "resumed")) == expected


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("reused", {1: 12, 3: 12}),
        ("twice", {1: 12, 2: 12}),
        ("rloo", {1: 12, 2: 12, 3: 12, 4: 12}),
    ],
)
def test_each_batch_is_logged_once_and_replays(alone, name, sizes):
    run = rf.read(alone / name)
    assert count_steps(run) == {("launch1", "train", step): n for step, n in sizes.items()}
    assert_replays(run)


def test_tool_calls_and_log_probabilities_are_kept(alone):
    rows = read_lines(path := alone / "agent/launch1/train_rank0.jsonl")
    assert CREDENTIAL not in path.read_text()
    for row in rows:
        assert row["loss_mask"] == [1, 0, 1, 1]
        assert row["sampler_logprobs"] == [-2.5, 0, None, -3]
    gaps = [abs(r["trainer_logprobs"][n] - r["sampler_logprobs"][n]) for r in rows for n in (0, 3)]
    (entry, _) = known(alone, "agent")["log"]
    assert entry["rlgroup/mismatch_mean_abs"] == pytest.approx(mean(gaps))
    assert rf.read(path).tool_calls.collect()["tool"].to_list() == ["add"] * 12


def test_a_hook_that_cannot_write_says_so_once(alone):
    assert (alone / "printed-0.txt").read_text().count("The hook has stopped") == 1
    assert known(alone, "blocked")["weights"] == known(alone, "bare")["weights"]


def test_the_example_is_captured(alone):
    run = rf.read(alone / "trl-demo/rollouts")
    assert count_steps(run) == {("launch1", "train", step): 12 for step in (1, 2, 3, 4)}
    assert_replays(run)
