"""Per-token lists: how they are read, which are kept, and the tables that follow from them."""

import io
import json
import math
import pickle
import random
import struct
import sys
import types
import zipfile
from pathlib import Path

import oracle
import polars as pl
import pytest
from logs import write

import rlgroup_frames as rf
from rlgroup_frames._engine import partitions
from rlgroup_frames._formats.base import Row
from rlgroup_frames._formats.token_lists import MISSING, take_lists
from rlgroup_frames._ingest import token_keeping

SAMPLER, TRAINER, IDS = [-0.1, -0.5, -2.0, -4.0], [-0.1, -0.6, -1.8, -3.0], [11, 12, 13, 14]
EXAMPLE = oracle.mismatch([[0, -0.1, 0.2, 1]])
ONES, WHOLE = [1] * 4, [1, 2, *IDS]
VALUES = ["position", "token_id", "sampler_logprob", "trainer_logprob", "in_loss"]
ROWS = list(zip(range(4), IDS, SAMPLER, TRAINER, [True] * 4, strict=True))


def lists(ids=IDS, mask=ONES, sampler=SAMPLER, trainer=TRAINER):
    sides = {"sampler_logprobs": sampler, "trainer_logprobs": trainer}
    return {"token_ids": ids, "loss_mask": mask, **sides}


def figures(run):
    return run.mismatch.select(*EXAMPLE).collect().to_dicts()


def values(run):
    return run.tokens.select(VALUES).collect().rows()


SHAPES = {
    "response": lists(),
    "no mask": lists(mask=None),
    "padded": lists([*IDS, 0], [*ONES, 0], [*SAMPLER, 0], [*TRAINER, -7]),
    "padded without a mask": lists([*IDS, 0, 0], None, [*SAMPLER, 0, 0], [*TRAINER, 0, 0]),
    "one side padded": lists(sampler=[*SAMPLER, 0, 0]),
    "all but one side padded": lists([*IDS, 0], [*ONES, 0], SAMPLER, [*TRAINER, -7]),
    "whole": lists(WHOLE, [0, 0, *ONES], [0, 0, *SAMPLER], [0, -3, *TRAINER]),
    "whole with nulls": lists(WHOLE, None, [None, None, *SAMPLER], [None, -3, *TRAINER]),
    "whole ids": lists(WHOLE),
    "whole ids and mask": lists(WHOLE, [0, 0, *ONES]),
    "whole ids and trainer": lists(WHOLE, trainer=[-2, -3, *TRAINER]),
    "nothing for the first": lists(WHOLE, [0, 0, *ONES], [0, *SAMPLER], [-3, *TRAINER]),
    "a batch of one": lists([IDS], [ONES], [SAMPLER], [TRAINER]),
    "as text": lists([*IDS, 0], list("11110"), list(map(str, SAMPLER)), [*TRAINER, "-inf"]),
    "verl": {"response_ids": IDS, "rollout_log_probs": SAMPLER, "old_log_probs": TRAINER},
    "slime": {"tokens": WHOLE, "rollout_log_probs": SAMPLER, "log_probs": TRAINER},
    "prime-rl": {"token_ids": IDS, "logprobs": SAMPLER, "trainer_logprobs": TRAINER},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_lists_are_lined_up(shape):
    found = take_lists(Row(extra=dict(SHAPES[shape])))
    assert [own.tolist() for own in found[:3]] == [[True] * 4, SAMPLER, TRAINER]
    assert (found.token_ids, found.is_unpaired) == (b"[11,12,13,14]", False)


def test_logged_lengths_say_where_the_prompt_ends():
    fields = lists(WHOLE, None, [-2, -3, *SAMPLER], [-2, -3, *TRAINER])
    assert take_lists(Row(extra=fields, prompt_tokens=2, response_tokens=4)).sampler.size == 4


def test_values_for_the_loss_tokens_alone():
    found = take_lists(Row(extra=lists([*WHOLE, 15], [0, 1, 1, 0, 0, 1, 1])))
    assert found.sampler.tolist() == [-0.1, -0.5, MISSING, MISSING, -2, -4]


def test_fields_of_other_kinds_stay():
    fields = {"logprobs": [{"token": "a"}], "token_ids": "1 2", "tokens": 7, "mask": [1]}
    assert take_lists(row := Row(extra=dict(fields))) is None
    assert row.extra == fields


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_plain_table(suffix):
    about = {"step": 1, "prompt": "p", "response": "abcd", "reward": 1.0, "worker": 3}
    rows = [about | lists() | {"tokens": list("abcd")}, about | lists(trainer=[0.0] * 4)]
    path = Path(f"log.{suffix}")
    write(path, rows) if suffix == "jsonl" else pl.DataFrame(rows).write_parquet(path)
    run = rf.read(path)
    assert figures(run) == [pytest.approx(EXAMPLE)]
    assert values(run) == ROWS + [(*row[:3], None, True) for row in ROWS]
    assert run.tokens.collect()["token"].to_list() == [*"abcd", *[None] * 4]
    first = run.rollouts.collect().row(0, named=True)
    assert (first["logprob_error"], first["extra"]) == (pytest.approx(1.511, 1e-3), '{"worker":3}')
    assert run.sql("select count(*) from tokens join mismatch using (step)").item() == 8


def test_what_cannot_count_is_counted():
    rows = [lists(sampler=[None, math.nan, -math.inf, -4.0]), lists(trainer=TRAINER[:3])]
    run = rf.read(write(Path("log.jsonl"), [{"prompt": "p", "reward": 1} | row for row in rows]))
    found = run.mismatch.select("n_tokens", "k1", "n_non_finite", "n_unpaired").collect()
    assert found.rows() == [(1, -1, 2, 1)]
    assert str([row[2] for row in values(run)[:4]]) == "[None, nan, -inf, -4.0]"


def test_turns_are_one_rollout():
    about = {"prompt": "p", "reward": 1, "rollout_id": "r"}
    halves = [lists(IDS[n : n + 2], [1, 1], SAMPLER[n : n + 2], TRAINER[n : n + 2]) for n in (0, 2)]
    run = rf.read(write(Path("log.jsonl"), [about | halves[n] | {"turn": n} for n in (1, 0)]))
    assert figures(run) == [pytest.approx(EXAMPLE)]
    found = run.tokens.select("turn", "position", "token_id").collect()
    assert found.rows() == [(0, 0, 11), (0, 1, 12), (1, 0, 13), (1, 1, 14)]


def test_no_text_keeps_no_ids_or_text():
    row = {"prompt": "p", "reward": 1, "tokens": ["zebra"] * 4} | lists([987654] * 4)
    rf.audit(write(Path("log.jsonl"), [row]), out="store", no_text=True, report=False)
    assert values(rf.read("store")) == [(n, None, *rest) for n, _, *rest in ROWS]
    (stored,) = map(pl.read_parquet, Path("store").rglob("*.tokens"))
    assert stored["token_ids", "texts"].rows() == [(None, None)]


def test_nemo_rl():
    row = {"content": [["p", "abcd"]], "rewards": [1.0], "token_ids": [[*WHOLE, 0]]}
    row |= {"token_loss_mask": [[0, 0, *ONES, 0]], "prev_logprobs": [[0.0, -3.0, *TRAINER, -9.0]]}
    row |= {"generation_logprobs": [[0.0, 0.0, *SAMPLER, 0.0]]}
    run = rf.read(write(Path("train_data_step1.jsonl"), [row]))
    assert (figures(run), values(run)) == ([pytest.approx(EXAMPLE)], ROWS)


def save_like_torch(path, samples, monkeypatch):
    """A tuple in a sample becomes a tensor: a view of one storage, after one other number."""
    torch, utils = types.ModuleType("torch"), types.ModuleType("torch._utils")
    for module, name in [(torch, "DoubleStorage"), (torch, "LongStorage")]:
        setattr(module, name, type(name, (), {"__module__": "torch"}))
    utils._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "torch._utils", utils)

    class Tensor:
        def __init__(self, numbers):
            self.numbers = numbers

        def __reduce__(self):
            return utils._rebuild_tensor_v2, (bytearray(b"x"), 1, (len(self.numbers),), (1,))

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if type(value) is Tensor:
                self.numbers = value.numbers
            if type(value) is not bytearray:
                return None
            is_float, name = type(self.numbers[0]) is float, str(len(archive.namelist()))
            layout = f"<{len(self.numbers) + 1}{'d' if is_float else 'q'}"
            archive.writestr(f"a/data/{name}", struct.pack(layout, 9, *self.numbers))
            return "storage", torch.DoubleStorage if is_float else torch.LongStorage, name

    samples = [{k: Tensor(v) if type(v) is tuple else v for k, v in s.items()} for s in samples]
    path.parent.mkdir(parents=True)
    with zipfile.ZipFile(path, "w") as archive:
        Pickler(content := io.BytesIO(), 5).dump({"rollout_id": 0, "samples": samples})
        archive.writestr("a/data.pkl", content.getvalue())


def test_slime_train_data(monkeypatch):
    sample = {"prompt": "p", "group_index": 0, "tokens": WHOLE, "response_length": 4, "reward": 1}
    samples = [sample | {"index": n, "rollout_log_probs": SAMPLER} for n in range(2)]
    trained = {"rollout_position": 1, "rewards": 0.0, "tokens": tuple(WHOLE), "response_lengths": 4}
    trained |= {"loss_masks": tuple(ONES), "rollout_log_probs": tuple(SAMPLER)}
    save_like_torch(Path("logs/rollout_data/0.pt"), samples, monkeypatch)
    trained["log_probs"] = tuple(TRAINER)
    save_like_torch(Path("logs/train_data/0.pt"), [trained], monkeypatch)
    run = rf.read("logs")
    assert figures(run) == [pytest.approx(EXAMPLE)]
    assert values(run) == [(*row[:3], None, True) for row in ROWS] + ROWS


def test_prime_rl_annotations():
    """The trace forks after its prompt, and the trainer writes a record for each branch."""
    nodes = [{"token_ids": [1, 2], "mask": [False, False], "parent": None}]
    for n in (0, 2):
        node = {"token_ids": [5, *IDS[n : n + 2]], "mask": [False, True, True], "parent": 0}
        nodes.append(node | {"logprobs": SAMPLER[n : n + 2], "sampled": True})
    trace = {"id": "t", "rewards": {"right": 1}, "nodes": nodes}
    episode = {"id": "e", "task": {"key": "k"}, "run": {"work": {"type": "train", "step": 1}}}
    folder, note = Path("logs/monitors/file/traces"), {"version": 2, "trace_id": "t", "info": {}}
    write(folder / "stream/00000.jsonl", [episode | {"traces": [trace]}])
    shipped = note | {"branches": [], "info": {"effective": True, "ship": {"step": 2}}}
    write(folder / "annotations/orch/00000.jsonl", [shipped])
    streams = [[None] * 3 + TRAINER[n : n + 2] for n in (0, 2)]
    notes = [note | {"branches": [{"index": n, "trainer_logprobs": streams[n]}]} for n in (1, 0)]
    write(folder / "annotations/trainer/00000.jsonl", notes)
    run = rf.read("logs")
    assert figures(run) == [pytest.approx(EXAMPLE)]
    assert [row[1:] for row in values(run) if row[-1]] == [row[1:] for row in ROWS]
    assert run.tokens.collect()["step"].to_list() == [2] * 6


@pytest.fixture
def large(monkeypatch):
    """Three steps of 20 rollouts with 10 tokens, under limits that make them a large log."""
    monkeypatch.setattr(partitions, "FEW_TOKENS", 250)
    monkeypatch.setattr(token_keeping, "FEW_TOKENS", 250)
    monkeypatch.setattr(token_keeping, "TOKENS_PER_STEP", 35)
    rng, rows = random.Random(0), []
    for n in range(60):
        sampler = [-rng.random() - 1 for _ in range(10)]
        trainer = [value - n % 20 * 0.05 for value in sampler]
        about = {"step": n // 20, "rollout_id": f"r{n % 20}", "prompt": f"p{n // 4}"}
        rows.append(about | {"reward": n % 2} | lists(None, None, sampler, trainer))
    return rows


def test_a_large_log_keeps_all_sums_and_some_lists(large):
    log = write(Path("log.jsonl"), large)
    run = rf.read(log)
    assert figures(run) == [pytest.approx(oracle.mismatch([[-n / 20] * 10 for n in range(20)]))] * 3
    for step in range(3):
        kept = dict(run.tokens.filter(step=step).select("rollout_id", "in_sample").collect().rows())
        assert sum(kept.values()) == 4
        assert {name for name in kept if not kept[name]} <= {"r18", "r19"} <= kept.keys()
    everything = rf.read(log, all_tokens=True).tokens.collect()
    assert (len(everything), everything["in_sample"].all()) == (600, True)


@pytest.mark.long
def test_incremental_equals_fresh(large):
    log, sizes = Path("log.jsonl"), []
    for piece in (large[:25], large[25:]):
        rf.audit(write(log, piece, "a"), out="store", report=False)
        sizes.append(len(pl.read_parquet("store/tokens.parquet")))
    grown, fresh = rf.read("store"), rf.read(log)
    assert sizes[0] == 250 > sizes[1]
    assert grown.tokens.collect().equals(fresh.tokens.collect())
    assert grown.mismatch.collect().equals(fresh.mismatch.collect())


@pytest.mark.long
def test_all_tokens_is_remembered(large):
    log = write(Path("log.jsonl"), large[:40])
    rf.audit(log, out="store", all_tokens=True, report=False)
    rf.audit(write(log, large[40:], "a"), out="store", report=False)
    assert len(pl.read_parquet("store/tokens.parquet")) == 600


@pytest.mark.long
def test_leads_say_where_and_since_when():
    rng, rows = random.Random(0), []
    for n in range(960):
        step, worker = n // 32, rng.choice("abcd")
        noise = 0.15 if worker == "c" and step >= 15 else 0.02
        sampler = [-1 - rng.random() for _ in range(30)]
        trainer = [value + rng.gauss(0, noise) for value in sampler]
        about = {"step": step, "group_id": n // 4, "reward": rng.randrange(2), "worker": worker}
        rows.append(about | lists(None, None, sampler, trainer))
    leads = rf.audit(write(Path("log.jsonl"), rows)).leads
    assert 15 in leads.filter(severity="warning")["onset_step"]
    assert leads["message"].str.contains('`worker` is "c"').any()


def test_lists_of_any_lengths_come_out_equally_long():
    rng = random.Random(0)

    def draw(*choices):
        return [rng.choice(choices) for _ in range(rng.randrange(7))]

    for _ in range(3000):
        sides = [draw(0, -1.5, -1.5, None, math.nan) for _ in "st"]
        fields = lists(draw(1, 2), draw(0, 1, 1), *sides) | {"tokens": draw("a")}
        counts = {"prompt_tokens": rng.randrange(4), "response_tokens": rng.randrange(4)}
        if found := take_lists(Row(extra=fields, **counts)):
            spelled = [json.loads(own) for own in found[3:5] if own]
            assert {len(own) for own in [*found[:3], *spelled] if own is not None} == {
                len(found.in_loss)
            }
            assert len(found.in_loss)
