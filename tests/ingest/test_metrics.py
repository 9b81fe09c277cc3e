"""The trainer's own curves, in each layout."""

import json
import math
from pathlib import Path

import polars as pl
import pytest
from logs import RUNS, first_is_quick, only, rlgroup, table, write
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

import rlgroup_frames as rf
from rlgroup_frames._tables.metrics import role_of

POINTS = [(1, 0.75), (2, 0.5), (3, 0.25)]
RAY = "\x1b[36m(TaskRunner pid=77)\x1b[0m "
LAYOUTS = {
    "verl/exp.jsonl": [{"step": s, "data": {"actor/entropy": v, "note": "x"}} for s, v in POINTS],
    "train.log": [
        "Config: lr:1e-6\n",
        *(
            f"{RAY}step:{s} - perf/time (s):2.000 - actor/entropy:np.float64({v})\n"
            for s, v in POINTS
        ),
        f"{RAY}step:4 - actor/entropy:0.",
    ],
    "logging.jsonl": [
        *(
            {"entropy": v, "global_step/max_steps": f"{s}/90", "elapsed_time": "3s"}
            for s, v in POINTS
        ),
        {"train_runtime": 9.0},
    ],
    "checkpoint-3/trainer_state.json": [
        {"log_history": [{"step": s, "entropy": v} for s, v in POINTS]}
    ],
    "wide.csv": ["Step,train/entropy,reward\n", *(f"{s},{v},0.5\n" for s, v in POINTS)],
    "long.csv": ["step,tag,value\n", *(f"{s},entropy,{v}\n" for s, v in POINTS)],
}


def entropy(run):
    return run.metrics.filter(role="entropy").select("step", "value").collect().rows()


@pytest.mark.parametrize("name", LAYOUTS)
def test_curves_are_read_from_a_named_file(name):
    write(Path("run/log.jsonl"), table(3))
    elsewhere = write(Path("other", name), LAYOUTS[name])
    named = rf.read(["run", elsewhere])
    assert (entropy(named), named.rollouts.collect().height) == (POINTS, 48)


@pytest.mark.parametrize("name", first_is_quick(LAYOUTS))
def test_curves_are_found_beside_the_logs_and_outlive_their_file(name):
    write(Path("run/log.jsonl"), table(3))
    write(Path("run", name), LAYOUTS[name])
    result = rlgroup("audit", "run", "--out", "store", "--no-report")
    assert ("Left out" in result.out, "Curves" in result.out, result.status) == (False, True, 0)
    Path("run", name).unlink()
    rf.audit("run", out="store", report=False)
    assert entropy(rf.read("store")) == POINTS


def test_tensorboard_events_after_a_restart():
    write(Path("run/log.jsonl"), table(3))
    Path("run/tb").mkdir()
    for stamp, points in ((100, [(1, 0.75), (2, 9.0)]), (200, POINTS[1:])):
        with open(f"run/tb/events.out.tfevents.{stamp}.node", "wb") as file:
            for step, value in points:
                summary = Summary(value=[Summary.Value(tag="actor/entropy", simple_value=value)])
                RecordWriter(file).write(Event(step=step, summary=summary).SerializeToString())
    assert entropy(rf.read("run")) == POINTS


@pytest.mark.long
def test_a_real_trainer_state():
    history = json.loads((RUNS / "trl-plain/trainer_state.json").read_text())["log_history"]
    expected = [(entry["step"], entry["entropy"]) for entry in history if "entropy" in entry]
    assert entropy(rf.read(RUNS / "trl-plain/completions")) == expected


def test_each_run_gets_its_own_curves():
    for name, value in (("a", 0.5), ("b", 0.25)):
        write(Path("runs", name, "log.jsonl"), table(3))
        write(Path(f"runs/project/{name}.jsonl"), [{"step": 1, "data": {"entropy": value}}])
    found = rf.read("runs").metrics.select("run_id", "value").collect().rows()
    assert found == [("a", 0.5), ("b", 0.25)]


@pytest.mark.parametrize(
    ("late", "kind"),
    [
        ({"actor/entropy": 0.02}, "collapsed"),
        ({"actor/kl_loss": 4.0}, "blown up"),
        ({"actor/grad_norm": 80.0}, "spiking"),
        ({"actor/grad_norm": 0.0}, "zero"),
        ({"actor/grad_norm": math.nan}, "not finite"),
    ],
)
def test_each_kind_of_unstable_update(late, kind):
    usual = {"actor/entropy": 0.9, "actor/kl_loss": 0.01, "actor/grad_norm": 1.2}
    write(Path("run/log.jsonl"), table(40))
    write(
        Path("run/exp.jsonl"),
        [{"step": s, "data": usual | (late if s >= 25 else {})} for s in range(1, 41)],
    )
    found = only("unstable-update", "run")
    assert (found["severity"], found["onset_step"]) == ("warning", pytest.approx(25, abs=2))
    assert f"is {kind} from step" in found["message"]


def test_curves_are_known_by_the_words_in_their_names():
    names = {
        "entropy": "train/approx_entropy entropy/all/mean actor/entropy_loss policy/entropy_avg",
        "kl": "train/kl_penalty actor/ppo_kl objective/kl objective/kl1_avg KL",
        "clip_share": "actor/pg_clipfrac clip_ratio/region_mean",
        None: "actor/entropy_coeff entropy/all/std eval_entropy cross_entropy actor/kl_coef "
        "mismatch_kl/all/mean train/gen_kl_error rollout_corr/kl weekly response_length/clip_ratio",
    }
    expected = {name: role for role, listed in names.items() for name in listed.split()}
    found = pl.DataFrame({"name": list(expected)}).with_columns(role=role_of(pl.col("name")))
    assert dict(found.rows()) == expected


def test_slimes_updates_are_put_under_the_step_of_their_batch():
    write(Path("run/log.jsonl"), table(3))
    with open("run/events.out.tfevents.100.node", "wb") as file:
        for step, value in POINTS:
            updates = [
                (2 * step, "train/entropy_loss", 9),
                (2 * step + 1, "train/entropy_loss", value),
            ]
            for counter, tag, number in [(step, "rollout/raw_reward", 0.5), *updates]:
                summary = Summary(value=[Summary.Value(tag=tag, simple_value=number)])
                RecordWriter(file).write(Event(step=counter, summary=summary).SerializeToString())
    assert entropy(rf.read("run")) == POINTS
