"""Each sample log, against what `data/manifest.jsonl` records of it."""

import statistics
from pathlib import Path

import pytest
from logs import ROOT, read_lines, write
from sample_logs import CHAT, MORE, alarms, only_quick, save, sizes, stored

import rlgroup_frames as rf

DATA = ROOT / "tests/data"
MANIFEST = {entry["path"]: entry for entry in read_lines(DATA / "manifest.jsonl")}
LAST_OF_FORMAT = {entry["expected"]["format"]: path for path, entry in MANIFEST.items()}
TEXTS = {"prompts_match": "prompt", "responses_match": "response", "references_match": "reference"}


def figures(run):
    """What the manifest may expect of a sample."""
    rows = run.rollouts.collect()
    ((run_id, log_format),) = (
        run._opened.catalog["runs"].select("run_id", "format").collect().rows()
    )
    groups, steps = list(dict.fromkeys(rows["group_id"])), rows["step"].drop_nulls().unique()
    return {
        "format": log_format,
        "run_id": run_id,
        "rows": len(rows),
        "groups": sizes(rows).total(),
        "group_sizes": sorted(sizes(rows)),
        "group_of_each": [groups.index(group) for group in rows["group_id"]],
        "steps": len(steps),
        "step_numbers": sorted(steps),
        "validation_share": rows["split"].eq_missing("validation").mean(),
        "rewards": rows["reward"].fill_nan(None).to_list(),
        "mean_reward": rows["reward"].mean(),
        "prompt_tokens": rows["prompt_tokens"].to_list(),
    }


@pytest.mark.parametrize("path", only_quick(MANIFEST, LAST_OF_FORMAT.values()))
def test_each_sample_reads_as_recorded(path):
    run = rf.read(DATA / path)
    found = figures(run)
    assert run.rejects.collect().is_empty()
    for name, expected in MANIFEST[path]["expected"].items():
        if name in TEXTS:
            matches = run.rollouts.collect()[TEXTS[name]].str.contains(expected)
            # A rollout that failed to start has no text, but it has its reference.
            assert matches.any()
            assert matches.all(ignore_nulls=TEXTS[name] != "reference"), name
        else:
            assert found[name] == pytest.approx(expected), name


@pytest.mark.long
@pytest.mark.parametrize("path", [path for path, entry in MANIFEST.items() if "warnings" in entry])
def test_a_sample_raises_no_false_alarm_and_is_stored_once(path):
    assert alarms(rf.audit(DATA / path, out="store")) <= set(MANIFEST[path]["warnings"])
    assert len(stored(DATA / path)) == MANIFEST[path]["expected"]["rows"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("path", "name", "scale"),
    [
        ("areal/trial0", "areal/grpo", lambda rewards: statistics.stdev(rewards) + 1e-5),
        ("roll/rollout_dump", "roll/grpo", lambda rewards: statistics.stdev(rewards) + 1e-6),
        ("openpipe-art/sums", "art/grpo", lambda rewards: statistics.pstdev(rewards) + 1e-6),
        ("rllm/exp", "rllm/grpo", lambda rewards: statistics.pstdev(rewards) + 1e-6),
        ("tinker-cookbook/run", "tinker/grpo", lambda _: 1),
        ("open-instruct/rollouts", "open-instruct/centered", lambda _: 1),
    ],
)
def test_each_trainer_has_its_estimator(path, name, scale):
    rows = rf.read(MORE / path).advantages.collect()
    assert set(rows["estimator"]) == {name}
    for group in rows.partition_by("split", "step", "group_id"):
        rewards = group["reward"].to_list()
        expected = [(reward - statistics.mean(rewards)) / scale(rewards) for reward in rewards]
        assert group["advantage"].to_list() == pytest.approx(expected, abs=1e-9)


@pytest.mark.long
def test_home_made_tables_with_some_of_the_same_fields_stay_tables():
    shared = [
        {"group_idx": 0, "traj_idx": 0},
        {"group_index": 0, "messages": CHAT, "metadata": {}, "metrics": {}},
        {"episode_id": "a:0", "training_step": 1},
        {"task_id": 1, "sample_idx": 0, "seqlen": 9},
        {"global_step": 1, "trajectory_data": "{}", "sampling_params": "{}"},
        {"prompt_idx": 0, "sample_idx": 0, "prompt_tokens": 3, "response_tokens": 4},
        {"eval": {"task": "sums", "model": "toy"}, "epoch": 1},
        {"task_name": "a", "trial_name": "b"},
        {"id": 1, "task_id": 1, "trial": 0, "termination_reason": "stop"},
    ]
    for n, fields in enumerate(shared):
        folder = Path(f"logs/exp__seed00{n}")
        save(folder / "config.json", {"seed": n})
        write(folder / "a.jsonl", [{"prompt": f"p{n}", "response": "r", "reward": 1} | fields])
    assert rf.read("logs").sql("select format from runs")["format"].to_list() == ["table"] * 9
