"""Each fast path gives the tables and rejects of the plain path, on seeded odd input."""

import json
import random
from pathlib import Path

import polars as pl
import pytest
from logs import first_is_quick
from polars.testing import assert_frame_equal
from pyarrow import parquet

import rlgroup_frames as rf
from rlgroup_frames._formats import messages
from rlgroup_frames._formats.base import Format
from rlgroup_frames._formats.guessing import table as plain_table
from rlgroup_frames._formats.guessing.table import Table
from rlgroup_frames._formats.trainers import agent_calls, agent_lightning, nemo_arrays, nemo_rl
from rlgroup_frames._ingest import blocks, chunks
from rlgroup_frames._ingest.writer import PartWriter
from rlgroup_frames._store import writing

SPACINGS = [(", ", ": "), (",", ":"), (" , ", " : "), (",\t", ":")]
ODD_LINES = ["", "noise", "[1]", "{}", '{"a": 1} {"a": 2}', '{"cut": "of', "// note", '{"a": NaN}']


def tables(source, names=("rollouts", "rejects"), **settings):
    run = rf.read(source, **settings)
    return {name: getattr(run, name).collect() for name in names}


def assert_same(fast, plain):
    for name, table in plain.items():
        assert_frame_equal(fast[name], table, check_exact=True)


def write_oddly(path, records, rng, odd=0.1):
    """JSON Lines in which some lines have other spacing or another order, or are no record."""
    lines = []
    for n, record in enumerate(records):
        fields, spacing = list(record.items()), SPACINGS[0]
        if n and rng.random() < odd:
            rng.shuffle(fields)
        if rng.random() < 3 * odd:
            spacing = rng.choice(SPACINGS)
        lines.append(json.dumps(dict(fields), separators=spacing, ensure_ascii=rng.random() < 0.5))
        if rng.random() < odd:
            lines.append(rng.choice(ODD_LINES))
    Path(path).write_text("\n".join(lines) + '\n{"torn', "utf-8", "backslashreplace")
    return path


def spied(monkeypatch, owner, name):
    """The list that will hold what a function returns."""
    results, function = [], getattr(owner, name)

    def spy(*arguments, **options):
        results.append(function(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(owner, name, spy)
    return results


SIDE_COLUMNS = {
    "format_reward": [0.5, 1e-7, -0.0, None, float("inf"), -float("inf"), float("nan")],
    "judge_score": ["1", "good", None, "n/a", "inf", "50%"],
    "bonus": [1, 2**60, None, -3],
    "correct": [True, False, None],
    "penalty": [None],
    'odd "name"\n': ["x", "", None, 'a\n"b"\\', "é\u2028\x7f\x01"],
    "latency": [1e21, 1e16, 1e-5, 0.1, None, float("nan")],
    "sandbox_error": [0, 1, None],
    "cached": [True, False, None],
}


@pytest.mark.parametrize("seed", first_is_quick(range(6)))
def test_components_and_extra_by_column(seed, monkeypatch):
    rng = random.Random(seed)
    names = rng.sample(list(SIDE_COLUMNS), [9, 9, 1, 2, 3, 5][seed])
    columns = {"reward": [0.0, 1.0], "prompt": ["p", "q"]} | {n: SIDE_COLUMNS[n] for n in names}
    frame = pl.DataFrame({name: rng.choices(kind, k=60) for name, kind in columns.items()})
    if seed == 1:
        frame = frame.cast({pl.Float64: pl.Float32})
    with monkeypatch.context() as patch:
        patch.setattr(Table, "parse", None)
        fast = tables(frame, no_text=seed % 2 == 1)
    monkeypatch.setattr(Table, "parse_columns", Format.parse_columns)
    assert_same(fast, tables(frame, no_text=seed % 2 == 1))


def test_fields_that_come_and_go_share_plans(monkeypatch):
    rng = random.Random(0)
    optional = {f"field_{n}": n for n in range(12)} | {"Task ID": "t", "is_truncated": True}
    records = [
        {"prompt": "p", "info": {"points": 1.0}}
        | {name: value for name, value in optional.items() if rng.random() < 0.5}
        for _ in range(200)
    ]
    path, columns = write_oddly("log.jsonl", records, rng, odd=0), {"reward": "info.points"}
    plans = spied(monkeypatch, plain_table, "_make_plan")
    fast = tables(path, columns=columns)
    assert 0 < len(plans) < 20
    monkeypatch.setattr(Table, "_matters", staticmethod(lambda name: True))
    assert_same(fast, tables(path, columns=columns))


@pytest.mark.parametrize("damaged", first_is_quick([True, False]))
def test_a_parquet_file_is_divided_by_row_group(damaged, monkeypatch):
    rows = {"prompt": [f"p{n // 4}" for n in range(400)], "reward": [n % 3 for n in range(400)]}
    parquet.write_table(pl.DataFrame(rows).to_arrow(), "log.parquet", row_group_size=50)
    if damaged:
        start = parquet.read_metadata("log.parquet").row_group(6).column(0).data_page_offset
        with open("log.parquet", "rb+") as file:
            file.seek(start)
            file.write(b"\xff" * 20)
    whole = tables("log.parquet")
    lost = [(301, "a Parquet file that is cut off or damaged from this row to row 350")] * damaged
    assert whole["rejects"].select("source_line", "reason").rows() == lost
    assert len(whole["rollouts"]) == 400 - 50 * damaged
    monkeypatch.setattr(chunks, "LEAST_BYTES", 300)
    monkeypatch.setattr(chunks, "MOST_BYTES", 300)
    divided = spied(monkeypatch, PartWriter, "begin")
    assert_same(tables("log.parquet"), whole)
    assert len(divided) > 2


def test_both_writers_store_the_same_part(monkeypatch):
    frame = pl.DataFrame(
        {"prompt": ["p", "é", None], "response": ["a", "", None], "reward": [1, float("nan"), 0]},
        strict=False,
    )
    plain = tables(frame)
    monkeypatch.setattr(writing, "_WORTH_PYARROW_BYTES", 0)
    written = spied(monkeypatch, writing, "_write_with_pyarrow")
    assert_same(tables(frame), plain)
    assert written


VERL_FIELDS = {
    "input": (["p", "é\n", ""], [None, 7, [{"role": "user", "content": "p"}]]),
    "output": (["so 1,2", "≤ 7", "", "a<tool_response>b</tool_response>c"], [None, "\ud800"]),
    "score": ([0.0, 1.0, float("nan")], [1, True, "high", None]),
    "step": ([1], [-1, 2**70, "2", 1.5]),
    "gts": (["4", "", None], [4, ["4"], 4.5]),
    "acc": ([0.0, 1.0, float("inf")], [True, None, "1", 2**60, 10**30]),
    "pred": (["12", "7", "x", None], [12]),
    "data_source": (["math", ""], [3, {"a": 1}]),
    "finish_reason": (["stop", "max_tokens"], [1]),
    "steps_taken": ([3, 2**60, None], [1.5]),
    "grade_ms": ([1.5], [None]),
    "reward": ([0.0], [None]),
    "uid": (["a_0_0", "a_b_1_2", "b", "", None], ["pad", 3]),
}
TABLE_FIELDS = {
    "prompt": (["p", "é\n", "", None], [7]),
    "response": (["a", "≤", None, "<tool_", "a<tool_response>b</tool_response>c"], [["a"]]),
    "reward": ([0.0, 1.0, float("nan")], [1, True, "high", None]),
    "step": ([1, 2], [2**62, 2**70, "2", 1.5]),
    "group_id": ([1, 2, None], ["g", 1.0]),
    "gts": (["4", "", None], [4]),
    "finish_reason": (["stop", "max_tokens"], [1]),
} | {name: (values, [{"a": 1}]) for name, values in SIDE_COLUMNS.items()}


@pytest.mark.parametrize("seed", first_is_quick(range(6)))
@pytest.mark.parametrize("kinds", [VERL_FIELDS, TABLE_FIELDS], ids=["verl", "table"])
def test_lines_as_columns(kinds, seed, monkeypatch):
    rng, records = random.Random(seed), []
    for _ in range(12):
        names = list(kinds)[:4] + [name for name in list(kinds)[4:] if rng.random() < 0.3]
        for _ in range(12):
            is_odd = {name: bool(records) and rng.random() < 0.01 for name in names}
            records.append({name: rng.choice(kinds[name][is_odd[name]]) for name in names})
    records[0]["gts"] = "4"  # or detection would look for the reference elsewhere
    path = write_oddly("1.jsonl", records, rng, odd=0.03)
    monkeypatch.setattr(blocks, "_FEWEST_LINES", 3)
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 1500)
    written = spied(monkeypatch, blocks, "_try_write_block")
    fast = tables(path, no_text=seed % 2 == 1)
    assert any(written)
    monkeypatch.setattr(blocks, "_can_parse_columns", lambda parser: False)
    assert_same(fast, tables(path, no_text=seed % 2 == 1))


def test_a_lone_message(monkeypatch):
    def read(value, role):
        found = messages.to_text(value, role)
        return found, getattr(found, "__dict__", None)

    said = [
        {"role": role, "content": content} | more
        for role in ("user", "assistant", "tool", None)
        for content in ("é", "", None, [{"text": "a"}])
        for more in ({}, {"reasoning_content": "b"})
    ]
    cases = [(v, r) for m in said for v in (m, [m], [m, m]) for r in ("user", "assistant")]
    fast = [read(*case) for case in cases]
    monkeypatch.setattr(messages, "_render_plain_message", lambda value, role: None)
    assert fast == [read(*case) for case in cases]


def nemo_row(rng):
    width = rng.randint(1, 14)
    start = rng.randint(0, width)
    mask = [int(start <= n < width - 2 and rng.random() < 0.9) for n in range(width)]
    outside = rng.choice([[0.0], [0.0, -2.5, -1e-7], [-2.5]])
    lists = {
        "token_ids": [rng.choice([1, 1, 20, 300]) for _ in mask],
        "token_loss_mask": mask,
        "advantages": [0.25] * width,
        "generation_logprobs": [rng.choice([0.0, -0.5, -1e-7]) if m else 0.0 for m in mask],
        "prev_logprobs": [-3 * rng.random() if m else rng.choice(outside) for m in mask],
    }
    name = rng.choice(list(lists))
    if (chance := rng.random()) < 0.4:
        odd = [1.5, -1, 2, 0, True, None, "1", [1], 10**30, float("nan"), -0.0, 1.0, 0.255]
        odd += ["1,2", [1, 2], {"a": 1, "b": 2}, {}, 1e300, 1e300]
        lists[name][rng.randrange(width)] = rng.choice(odd)
    elif chance < 0.5:
        lists[name] = rng.choice([lists[name][1:], lists[name] * 2, [], None])
    elif chance < 0.55:
        del lists[name]
    row = {"content": ["question", "answer", ""], "rewards": 1.0, "input_lengths": width} | lists
    return {name: [value] for name, value in row.items()}


def test_nemo_arrays_as_spelled(monkeypatch):
    rng = random.Random(0)
    path = write_oddly("train_data_step1.jsonl", [nemo_row(rng) for _ in range(600)], rng)
    Path(path).write_bytes(Path(path).read_bytes().replace(b"1e+300", b"1e999"))
    proved = spied(monkeypatch, nemo_rl, "read_raw_arrays")
    fast = tables(path)
    assert sum(isinstance(arrays, nemo_arrays.Arrays) for arrays in proved) > 100
    monkeypatch.setattr(nemo_rl, "read_raw_arrays", lambda record: None)
    monkeypatch.setattr(nemo_rl, "_find_repeated_item", lambda spelled, position: None)
    assert_same(fast, tables(path))


def agent_calls_of(rng, rollout):
    """Calls that mostly extend each other. Some repeat, drift, or hold what is no token ID."""
    history = [rng.choice([1, 20, 300]) for _ in range(3)]
    for _ in range(6):
        prompt, answer = list(history), [rng.choice([1, 12, 300]) for _ in range(2)]
        if rng.random() < 0.25:
            odd = [1.5, 1.0, -1, 121, True, None, "]", [1], [], {}, float("nan"), 777, 888, 999]
            prompt[rng.choice([-1, -1, rng.randrange(len(prompt))])] = rng.choice(odd)
        response = {"prompt_token_ids": prompt, "choices": [{"token_ids": answer}]}
        request = {"prompt_token_ids": history} if rng.random() < 0.1 else {}
        data = {"request": request, "response": [response] if rng.random() < 0.1 else response}
        yield {"event_type": "model_request", "rollout_id": rollout, "data": data}
        history = history + rng.choice([[], answer, answer, answer]) + [5] * rng.randint(0, 2)


def test_prompts_that_repeat_the_last_call(monkeypatch):
    rng = random.Random(0)
    events = [event for n in range(150) for event in agent_calls_of(rng, f"r{n}")]
    path = Path(write_oddly("events.jsonl", events, rng, odd=0.04))
    text = path.read_text(encoding="utf-8")
    path.write_text(text.replace("777", "07").replace("888", "").replace("999", "9 9"), "utf-8")
    names = ("rollouts", "triplets", "rejects")
    prefixes = spied(monkeypatch, agent_calls.Tokens, "find_prefix")
    lines = spied(monkeypatch, agent_lightning._LineDecoder, "_decode_around_prompt")
    fast = tables(path, names)
    assert sum(map(bool, prefixes)) > 300
    assert sum(map(bool, lines)) > 300
    monkeypatch.setattr(agent_calls.Tokens, "find_prefix", lambda self, asked: None)
    monkeypatch.setattr(agent_lightning._LineDecoder, "_decode_around_prompt", lambda *_: None)
    assert_same(fast, tables(path, names))
