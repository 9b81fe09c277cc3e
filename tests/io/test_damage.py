"""Bad input costs its own line and nothing else, and the message names the cause."""

import gzip
import json
import random
from pathlib import Path

import pytest
from logs import (
    SAMPLES,
    as_json,
    call,
    finding,
    first_is_quick,
    nemo,
    reward,
    rlgroup,
    table,
    verl,
    write,
)

import rlgroup_frames as rf
from rlgroup_frames._io import json_lines

LOGS = {
    "verl": verl(1, 10),
    "table": table(1, 10),
    "nemo-rl": [nemo([1, 2, n // 4], n % 2) for n in range(40)],
    "agent-lightning": [
        e for n in range(20) for e in (call([n], rollout=f"r{n}"), reward(1, f"r{n}"))
    ],
    "verifiers": [
        json.loads(line) for line in (SAMPLES / "verifiers/results.jsonl").read_text().splitlines()
    ],
    "prime-rl": [
        json.loads(line) for line in next(SAMPLES.rglob("traces.jsonl")).read_text().splitlines()
    ],
}
ODD = [
    None,
    True,
    -1,
    1e308,
    10**30,
    "",
    "x",
    [],
    {},
    [None],
    [[1]],
    {"a": []},
    [{"role": 3}],
    "\ud800",
]


def mutated(row, rng):
    line = json.dumps(row).encode()
    place = rng.randrange(len(line))
    if rng.random() < 0.5:
        noise = rng.choice([b"\xff", b'"', b"{", b"\x00", b"NaN", b",", b"\\"])
        return rng.choice(
            [line[:place], line[place:], line[:place] + noise + line[place + 1 :], b""]
        )
    row = inner = json.loads(line)
    while True:
        key = rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        if not (inner[key] and isinstance(inner[key], dict | list) and rng.random() < 0.7):
            inner[key] = rng.choice(ODD)
            return json.dumps(row).encode()
        inner = inner[key]


@pytest.mark.parametrize("kind", first_is_quick(LOGS))
@pytest.mark.parametrize("seed", first_is_quick(range(3)))
def test_every_line_is_accounted_for(kind, seed):
    rng = random.Random(seed)
    rows = LOGS[kind] * 8
    intact = {n for n in range(1, len(rows) + 1) if n < 3 or rng.random() < 0.3}
    lines = [
        json.dumps(row).encode() if n in intact else mutated(row, rng)
        for n, row in enumerate(rows, 1)
    ]
    Path("log.jsonl").write_bytes(b"\n".join(lines) + b"\n")
    run = rf.read("log.jsonl")
    counts = as_json(rf.audit(run))["lines"]
    rejected = run.rejects.collect()["source_line"].to_list()
    assert counts["read"] + len(rejected) + sum(counts["skipped"].values()) == len(lines)
    assert rejected and not intact & set(rejected)
    if kind in ("verl", "table", "nemo-rl", "verifiers"):
        read = run.rollouts.collect()["source_line"].to_list()
        blank = [n for n, line in enumerate(lines, 1) if not line.strip(b"\0 ")]
        assert sorted(read + rejected + blank) == list(range(1, len(lines) + 1))


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("INFO starting the trainer\n", "not JSON"),
        (
            '{"input": "a", "output": "b", "score": "high", "step": 1}\n',
            "score is text, not a number",
        ),
        ('{"input": "a", "output": "b", "score": 1, "step": 1.5}\n', "step is not a whole number"),
        ('{"input": "a" "output"}\n', "invalid JSON: expecting ',' delimiter at column 15"),
        ('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}\n", "nested deeper than the limit"),
    ],
    ids=range(5),
)
def test_a_bad_first_line_is_a_reject(line, reason):
    run = rf.read(write(Path("1.jsonl"), [line, *verl(1)]))
    ((file, number, given, _),) = run.rejects.collect().rows()
    assert (Path(file).name, number) == ("1.jsonl", 1)
    assert reason in given
    assert len(run.rollouts.collect()) == 16


@pytest.mark.long
def test_a_line_of_50_megabytes_is_read():
    rows = verl(1)
    rows[3]["output"] = "x" * 50_000_000
    assert (
        rf.read(write(Path("1.jsonl"), rows)).rollouts.collect()["response_chars"].max()
        == 50_000_000
    )


def test_a_line_past_the_limit_is_refused_alone(monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_RECORD_BYTES", 1000)
    rows = verl(1)
    rows[3]["output"] = "x" * 5_000_000
    run = rf.read(write(Path("1.jsonl"), rows))
    assert run.rejects.collect()["source_line"].to_list() == [4]
    assert run.rollouts.collect()["source_line"].to_list() == [1, 2, 3, *range(5, 17)]


@pytest.mark.long
def test_an_incomplete_last_line_is_only_a_warning():
    audit = rf.audit(write(Path("1.jsonl"), [*verl(1), '{"input": "a']))
    assert finding(audit, "unreadable-lines")["severity"] == "warning"


@pytest.mark.long
def test_a_cut_off_gzip_keeps_what_precedes_the_cut():
    whole = gzip.compress(write(Path("plain"), verl(1, 2000)).read_bytes())
    Path("1.jsonl.gz").write_bytes(whole[: len(whole) // 2])
    run = rf.read("1.jsonl.gz")
    assert 3000 < len(run.rollouts.collect()) < 5000
    assert "cut off" in run.rejects.collect()["reason"][-1]


def test_a_lone_surrogate_is_replaced():
    run = rf.read(write(Path("1.jsonl"), [verl(1)[0] | {"output": "a\ud83d"}]))
    assert run.rollouts.collect()["response"].to_list() == ["a\ufffd"]


def test_a_damaged_line_keeps_its_place_in_blocks():
    rows = [{"response": str(n), "reward": n} for n in range(6)]
    rows[1] = '{"response": "1", "rew\n'
    ids = rf.read(write(Path("a.jsonl"), rows), group_by="position:2").rollouts.collect()[
        "group_id"
    ]
    assert ids.to_list() == ["0", "1", "1", "2", "2"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<PLACEHOLDER ROW>\n" * 5, "placeholder"),
        (b"", "empty file"),
        (b'{"prompt": "a"}\n', "no reward field"),
        (b"PAR1 and nothing more", "Parquet"),
        (None, "empty folder"),
    ],
)
def test_what_is_no_log_is_named(content, cause):
    Path("logs").mkdir()
    if content is not None:
        Path("logs/a.jsonl").write_bytes(content)
    result = rlgroup("audit", "logs", "--out", "o")
    assert (result.status, result.out) == (2, "")
    assert cause in result.err
    assert not Path("o").exists()
