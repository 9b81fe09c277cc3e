"""The hooks, against stand-ins that follow the source of verl 0.9.1 and slime 624b824a."""

import datetime
import importlib
import json
import logging
import math
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from logs import ROOT, python, read_lines, rlgroup

import rlgroup_frames as rf
from rlgroup_frames._api import beside
from rlgroup_frames.hooks import slime
from rlgroup_frames.hooks._figures import measure_flat_groups, measure_mismatch
from rlgroup_frames.hooks._values import to_plain

ARGS = SimpleNamespace(reward_key=None, eval_reward_key=None)
REFUSAL = "I'm sorry, but I can't help with that request."


@pytest.fixture(autouse=True)
def configured(monkeypatch):
    monkeypatch.setenv("RLGROUP_OUT", "out")
    monkeypatch.setenv("RLGROUP_BEHAVIORS", "0")
    slime._get_recorder.cache_clear()
    yield
    slime._get_recorder().close()


def sample(index, reward, status="completed", **fields):
    usual = {
        "group_index": index // 2,
        "index": index,
        "rollout_id": None,
        "prompt": f"What is {index // 2} and 1?",
        "response": f"It is {index}.",
        "tokens": [1, 2, 3, 7, 8],
        "response_length": 2,
        "label": "1",
        "loss_mask": None,
        "weight_versions": ["3"],
        "rollout_log_probs": [-0.5, -1.0],
        "remove_sample": False,
        "multimodal_inputs": None,
        "metadata": {},
    }
    return SimpleNamespace(**usual | fields, reward=reward, status=SimpleNamespace(value=status))


def log_step(step, samples=None, args=ARGS):
    metrics = {}
    samples = samples or [sample(4 * step + n, reward) for n, reward in enumerate([1, 0, 1, 1])]
    assert slime.log_rollouts(step, args, samples, metrics, 1.0) is False
    return metrics


def launch(*steps):
    slime._get_recorder.cache_clear()
    for step in steps:
        log_step(step)


def list_steps():
    return rf.read("out").sql("select run_id, step, count(*) from rollouts group by all").rows()


@pytest.mark.long
def test_attaching_imports_no_trainer_and_no_polars():
    code = "import sys, rlgroup_frames as rf; rf.attach(object(), out='o'); print(*sys.modules)"
    result = python("-c", code)
    assert not {"polars", "numpy", "torch", "trl", "verl"} & set(result.stdout.split())
    assert result.stderr.count("\n") == 1
    assert "object is not a supported GRPO or RLOO trainer" in result.stderr


def test_any_value_can_be_logged():
    loop = []
    loop += [loop, loop]
    pictures = [np.full((40, 40), shade) for shade in (0, 0, 1)]
    values = [np.float32("nan"), np.arange(2), "\ud800", datetime.date(2026, 1, 2), loop, {2: {3}}]
    assert to_plain(values) == ["nan", [0, 1], "?", "2026-01-02", ["<list>"] * 2, {"2": [3]}]
    first, same, other = to_plain(pictures)
    assert first == same != other


def test_figures_match_worked_examples():
    groups = [[1, 1, None], [0, 1], [1e7, 1e7 + 1], [1, math.nan], [0, 2e-6]]
    assert measure_flat_groups(groups) == {"rlgroup/flat_groups": 0.5}
    row = {
        "sampler_logprobs": [-0.1, -0.5, -2, -4, 0, math.nan],
        "trainer_logprobs": [-0.1, -0.6, -1.8, -3, -9, -1],
        "loss_mask": [1, 1, 1, 1, 0, 1],
    }
    expected = {"rlgroup/mismatch_k3": 0.186, "rlgroup/mismatch_mean_abs": 0.325}
    assert measure_mismatch([row]) == pytest.approx(expected, abs=1e-3)


def test_slime_is_read_without_flags_or_guesses():
    args = SimpleNamespace(reward_key="total", eval_reward_key=None)
    rewards = [{"total": total, "style": 0.5, "why": "ok"} for total in (1, 0, 1, 1, math.nan, 0)]
    samples = [sample(n, reward) for n, reward in enumerate(rewards)]
    samples[1] = sample(1, rewards[1], "truncated", metadata={"score": 9, "file": object()})
    figures = log_step(0, samples, args)
    assert figures == {"rlgroup/flat_groups": 0.5, "rlgroup/cut_off": 1 / 6}
    held_out = [sample(n, rewards[n], group_index=None) for n in range(4)]
    datasets = {name: {"samples": held_out} for name in ("a", "b")} | {"c": {"rewards": [1]}}
    assert slime.log_evaluation(0, args, datasets, None) is False

    assert "Fields" not in rlgroup("audit", "out", "--out", "store", "--no-report").out
    run = rf.read("store")
    rows = run.rollouts.filter(split="train").collect()
    assert rows["reward"].to_list() == pytest.approx([1, 0, 1, 1, math.nan, 0], nan_ok=True)
    assert rows["group_id"].to_list() == list("001122")
    facts = "finish_reason", "reference", "prompt_tokens", "response_tokens", "policy_version"
    assert rows.select(facts).row(1) == ("length", "1", 3, 2, 3)
    assert set(run.components.collect()["name"]) == {"style"}
    sizes = "select data_source, count(*) from rollouts where split = 'validation'"
    assert sorted(run.sql(f"{sizes} group by 1, group_id").rows()) == [(n, 2) for n in "aabb"]
    line = read_lines(Path("out/launch1/train_rank0.jsonl"))[0]
    assert (line["token_ids"], line["sampler_logprobs"]) == ([7, 8], [-0.5, -1])


def test_slimes_segments_are_turns_and_pictures_tell_prompts_apart():
    def seeing(index, shade, **fields):
        pictures = {"images": [np.full((40, 40), shade)]}
        return sample(index, 1, prompt="What is it?", multimodal_inputs=pictures, **fields)

    segments = [seeing(0, 0, rollout_id=0, response=said) for said in ("Look.", "A cat.")]
    log_step(0, [*segments, seeing(1, 0), seeing(2, 1), seeing(3, 1)])
    rows = rf.read("out").rollouts.collect().sort("rollout_id")
    assert rows["n_turns"].fill_null(1).to_list() == [2, 1, 1, 1]
    assert rows["prompt_key"].rle_id().to_list() == [0, 0, 1, 1]


def test_slimes_logger_gets_the_figures_if_there_is_no_dictionary(monkeypatch):
    logged = []
    own = SimpleNamespace(
        compute_rollout_step=lambda args, rollout_id: 10 * rollout_id,
        logging_utils=SimpleNamespace(log=lambda args, values, step_key: logged.append(values)),
    )
    monkeypatch.setitem(sys.modules, "slime.observability.rollout_metrics", own)
    slime.log_rollouts(2, ARGS, [sample(0, 1), sample(1, 1)], None, 1.0)
    assert logged == [{"rlgroup/flat_groups": 1, "rlgroup/cut_off": 0, "rollout/step": 20}]


@pytest.mark.long
def test_only_a_job_that_continues_where_the_last_ended_shares_its_run():
    launch(0, 1)
    launch(2)
    launch(2, 3)
    with open("out/launch2/train_rank0.jsonl", "a") as file:
        file.write('{"step":4,"split":"train","gro')
    launch(5)
    steps = {"launch1": (0, 1, 2), "launch2": (2, 3), "launch3": (5,)}
    assert sorted(list_steps()) == [(name, step, 4) for name in steps for step in steps[name]]


def test_a_datasets_own_score_is_no_component():
    row = {"prompt": "p", "reward": 1, "components": {"style": 1}, "extra": {"score": 3}}
    slime.Recorder("out", behaviors=False).append(1, "train", [row])
    components, extra = rf.read("out").rollouts.select("components", "extra").collect().row(0)
    assert (json.loads(components), json.loads(extra)) == ({"style": 1}, {"score": 3})


def test_two_jobs_never_share_a_file(caplog):
    early, late = (slime.Recorder("out", behaviors=False) for _ in range(2))
    for recorder in (early, late):
        recorder.begin_launch(1, "train")
    for recorder in (early, late):
        recorder.attempt(recorder.append, 1, "train", [{"extra": {}}])
    assert len(read_lines(Path("out/launch1/train_rank0.jsonl"))) == 1
    assert "File exists" in caplog.text


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs /dev/full")
def test_a_full_disk_is_reported_once(caplog):
    log_step(0)
    (path := Path("out/launch1/train_rank0.jsonl")).unlink()
    path.symlink_to("/dev/full")
    assert [log_step(1), log_step(2)] == [{}, {}]
    (message,) = caplog.messages
    assert "No space left" in message


@pytest.mark.parametrize("out", ["", "s3://bucket/run"])
def test_a_missing_folder_is_reported_once(caplog, monkeypatch, out):
    monkeypatch.setenv("RLGROUP_OUT", out)
    launch(0, 1)
    (message,) = caplog.messages
    assert "RLGROUP_OUT must name a local folder" in message
    assert os.listdir() == []


def test_an_unknown_version_is_reported_once(caplog):
    for step in (0, 1):
        log_step(step, [object()])
    (message,) = caplog.messages
    assert "may not support this version" in message


def test_behaviors_are_counted_in_the_newest_step():
    log_step(0, [sample(n, 0, response=REFUSAL) for n in range(4)])
    log_step(1, [sample(4, None, response=REFUSAL), *(sample(n, None) for n in (5, 6, 7))])
    figures = beside.count_behaviors(beside.read_newest_step(Path("out")))
    shown = {name: value for name, value in figures.items() if value}
    assert shown == {"rlgroup/behaviors/refuses": 0.25, "rlgroup/behaviors/step": 1}
    assert figures["rlgroup/behaviors/edits_tests"] == 0


@pytest.mark.long
def test_children_pass_on_behaviors_and_warnings(caplog, monkeypatch):
    recorder = slime.Recorder("out", watch=True, every=1)
    monkeypatch.setattr(slime._get_recorder(), "__dict__", recorder.__dict__)
    figures = log_step(0, [sample(n, r) for n, r in enumerate([1, 0, 1, math.nan])])
    figures |= log_step(1)
    for _ in range(600):
        figures |= recorder.collect_news()
        if figures["rlgroup/warnings"] and "rlgroup/behaviors/refuses" in figures:
            break
        time.sleep(0.2)
    assert figures["rlgroup/behaviors/refuses"] == 0
    assert figures["rlgroup/warnings"] == len(caplog.messages) > 0
    assert "error, non-finite-reward, launch1: " in caplog.text
    assert Path("out-audit").is_dir()


@pytest.mark.long
def test_children_end_with_a_job_that_is_killed():
    code = (
        "from rlgroup_frames.hooks._recorder import Recorder\n"
        "recorder = Recorder('out', watch=True)\n"
        "recorder.append(1, 'train', [{'prompt': 'p', 'reward': 1, 'extra': {}}])\n"
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as job:
        job.stdout.readline()
        children = psutil.Process(job.pid).children()
        job.kill()
        # The children share this pipe, which therefore closes only when both have ended.
        job.communicate(timeout=120)
    assert len(children) == 2


VERL = """
import transfer_queue as tq

class PPOTrainer:
    def step(self, metrics, timing_raw):
        return self.batch

    def _validate(self):
        for keys in self.held_out:
            tq.kv_clear(keys=keys, partition_id="val")
        return {"val-core/acc": 1}
"""


class Column(list):
    """A nested tensor, or a stack of other values."""

    def unbind(self):
        return [np.array(row) for row in self]

    def tolist(self):
        return list(self)


class Queue:
    def __init__(self):
        self.train, self.val = {}, {}

    def kv_batch_get(self, keys, partition_id, select_fields):
        rows = [getattr(self, partition_id)[key] for key in keys]
        return {f: Column(row[f] for row in rows) for f in select_fields if f in rows[0]}

    def kv_clear(self, keys, partition_id):
        for key in keys:
            del getattr(self, partition_id)[key]


@pytest.fixture
def load_verl(monkeypatch):
    """Loads the entry point as verl does, and then imports the trainer."""
    folder = Path("site/verl/trainer/ppo")
    (folder / "v1").mkdir(parents=True)
    (folder / "v1/trainer_base.py").write_text(VERL)
    (folder / "ray_trainer.py").write_text("class RayPPOTrainer:\n    def fit(self): return 7")
    monkeypatch.syspath_prepend(Path("site").resolve())
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setitem(sys.modules, "transfer_queue", Queue())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    plugin = project["entry-points"]["verl.plugins"]["rlgroup"]

    def load(trainer="v1.trainer_base"):
        sys.modules.pop(plugin, None)
        importlib.import_module(plugin)
        assert "verl" not in sys.modules
        return importlib.import_module(f"verl.trainer.ppo.{trainer}")

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "verl"]:
        del sys.modules[name]


def output(reward, advantage=None, length=3):
    mask = [1, 0, 1, 1][:length]
    fields = {
        "prompts": [5, 6],
        "responses": [7, 8, 9, 9][:length],
        "response_mask": mask,
        "rm_scores": [0] * (length - 1) + [reward],
        "rollout_log_probs": [-1.0] * length,
        "data_source": "sums",
        "reward_model": {"ground_truth": "9"},
        "extra_fields": {"reward_extra_info": {"acc": np.bool_(reward), "pred": "9"}},
    }
    if advantage is None:
        return fields
    return fields | {"advantages": [advantage * m for m in mask], "old_log_probs": [-1.5] * length}


def make_trainer(module):
    high = 0.5 / (math.sqrt(0.5) + 1e-6)
    module.tq.train |= {"u_a_0_1": output(1, high), "u_a_1_0": output(0, -high, 4)}
    module.tq.train |= {"u_a_0_0": output(1, high), "pad_0_0": output(0, 0)}
    module.tq.train |= {"b_0_0": output(1, 0), "b_1_0": output(1, 0)}
    module.tq.val |= {"c_0_0": output(1), "d_0_0": output(0)}
    keys, trainer = list(module.tq.train), module.PPOTrainer()
    tags = [{"is_padding": key.startswith("pad"), "min_global_steps": 2} for key in keys]
    trainer.batch = SimpleNamespace(keys=keys, tags=tags, partition_id="train")
    trainer.held_out, trainer.global_steps = [["c_0_0"], ["d_0_0"]], 3
    trainer.tokenizer = SimpleNamespace(decode=lambda ids, skip_special_tokens: json.dumps(ids))
    rollout = SimpleNamespace(response_length=4)
    trainer.config = SimpleNamespace(actor_rollout_ref=SimpleNamespace(rollout=rollout))
    return trainer


def test_verls_steps_and_validation_are_captured(load_verl):
    module, metrics = load_verl(), {}
    trainer = make_trainer(module)
    assert trainer.step(metrics, {}) is trainer.batch
    assert trainer._validate() == {"val-core/acc": 1}
    assert (type(module.tq), module.tq.val) == (Queue, {})
    expected = {"flat_groups": 0.5, "cut_off": 0.25, "mismatch_mean_abs": 0.5}
    expected["mismatch_k3"] = math.exp(-0.5) - 0.5
    assert metrics == pytest.approx({f"rlgroup/{name}": value for name, value in expected.items()})

    run = rf.read("out")
    assert run.sql(
        "select rollout_id, group_id, split, reward from rollouts order by 1"
    ).rows() == [
        ("b_0", "b", "train", 1),
        ("b_1", "b", "train", 1),
        ("c_0", "c", "validation", 1),
        ("d_0", "d", "validation", 0),
        ("u_a_0", "u_a", "train", 1),
        ("u_a_1", "u_a", "train", 0),
    ]
    facts = run.sql("select distinct step, data_source, reference from rollouts")
    assert facts.rows() == [(3, "sums", "9")]
    assert set(run.components.collect()["name"]) == {"acc"}
    rows = run.advantages.filter(split="train").collect()
    assert set(rows["origin"]) == {"replayed"}
    assert rows["advantage"].to_list() == pytest.approx(rows["logged_advantage"])


def test_the_verl_plugin_is_idle_until_it_is_configured(load_verl, monkeypatch):
    monkeypatch.delenv("RLGROUP_OUT")
    finders, metrics = list(sys.meta_path), {}
    make_trainer(load_verl()).step(metrics, {})
    assert (sys.meta_path, metrics, os.listdir()) == (finders, {}, ["site"])


def test_verls_legacy_trainer_is_told_apart(load_verl, caplog):
    with caplog.at_level(logging.WARNING):
        assert load_verl("ray_trainer").RayPPOTrainer().fit() == 7
    assert "only verl's V1 trainer" in caplog.text
