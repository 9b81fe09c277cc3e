"""Any table, in any container, and folders that hold several runs."""

import bz2
import gzip
import json
import random
import re
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest
from logs import changed, first_is_quick, rlgroup, table, verl, write
from polars.testing import assert_frame_equal
from sample_logs import only_quick, rollouts

import rlgroup_frames as rf
from rlgroup_frames._formats.base import Format
from rlgroup_frames._formats.guessing.table import Table
from rlgroup_frames._secrets import define_mask_macro

FRAME = pl.DataFrame(changed(table(2), [1, 2], reward=[0.25, None], response='a "b",\n c; é'))
LINES = FRAME.write_ndjson().encode()
CSV = FRAME.write_csv()


def compressed(content, codec):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as stream:
        stream.write(content)
    return sink.getvalue().to_pybytes()


SAVED = {
    "a.jsonl": LINES,
    "bom.jsonl": b"\xef\xbb\xbf" + LINES,
    "utf16.jsonl": LINES.decode().encode("utf-16"),
    "crlf.jsonl": LINES.replace(b"\n", b"\r\n\r\n"),
    "a.jsonl.gz": gzip.compress(LINES),
    "a.jsonl.zst": compressed(LINES, "zstd"),
    "lines.json": LINES,
    "array.json": json.dumps(FRAME.to_dicts(), indent=2).encode(),
    "wrapped.json": json.dumps({"model": "m", "results": FRAME.to_dicts()}).encode(),
    "columns.json": json.dumps(FRAME.to_dict(as_series=False)).encode(),
    "strings.jsonl": FRAME.cast(pl.String).write_ndjson().encode(),
    "a.csv": CSV.encode(),
    "a.csv.gz": gzip.compress(CSV.encode()),
    "windows.csv": CSV.encode("cp1252"),
    "utf16.csv": CSV.encode("utf-16"),
    "unmarked.jsonl": LINES.decode().encode("utf-16-be"),
    "a.jsonl.bz2": bz2.compress(LINES, 1),
    "commented.json": json.dumps(FRAME.to_dicts(), indent=2)
    .replace("\n  }", ", // x\n  }")
    .encode(),
    "comma.csv": FRAME.with_columns(pl.lit(1).alias("Length, tokens"))
    .write_csv(separator=";")
    .encode(),
    "a.tsv": FRAME.write_csv(separator="\t").encode(),
    "german.csv": FRAME.write_csv(separator=";", decimal_comma=True).encode(),
    "titled.csv": ("Rollouts of March\n\n" + CSV).encode("utf-8-sig"),
    "names.csv": ("Global Step,Group,QUESTION,Completion,Score" + CSV[CSV.index("\n") :]).encode(),
    "a.arrow": FRAME.write_ipc(None).getvalue(),
    "a.arrows": FRAME.write_ipc_stream(None).getvalue(),
}
QUICK = ["a.jsonl.zst", "utf16.jsonl", "commented.json", "wrapped.json", "windows.csv", "a.arrow"]


@pytest.mark.parametrize("name", only_quick(SAVED, QUICK))
def test_a_saved_table_reads_as_it_was(name):
    Path(name).write_bytes(SAVED[name])
    assert rollouts(name).select(FRAME.columns).equals(FRAME)


@pytest.mark.parametrize(
    "convert",
    first_is_quick([lambda f: f, pl.DataFrame.lazy, pl.DataFrame.to_arrow, pl.DataFrame.to_pandas]),
)
def test_frames_in_memory(convert):
    assert rollouts(convert(FRAME)).select(FRAME.columns).equals(FRAME)


def test_our_own_output_is_a_table_again():
    first = rollouts(write(Path("v/1.jsonl"), [row | {"acc": 1, "note": "x"} for row in verl(1)]))
    first.write_parquet("again.parquet")
    names = ["run_id", "split", "step", "group_id", "rollout_id", "prompt", "reward", "components"]
    assert rollouts("again.parquet").select(names).equals(first.select(names))


@pytest.mark.long
def test_nested_fields_are_mapped_and_the_rest_stays_queryable():
    write(Path("a.jsonl"), [{"q": "p", "info": {"score": n, "level": "hard"}} for n in (0, 1)])
    assert (
        rlgroup(
            "audit",
            "a.jsonl",
            "--out",
            "o",
            "--column",
            "reward=info.score",
            "--column",
            "prompt=q",
        ).status
        == 0
    )
    query = "select prompt, reward, extra ->> '$.info.level' as level from rollouts"
    rows = json.loads(rlgroup("sql", "o", query, "--json").out)
    assert rows == [{"prompt": "p", "reward": n, "level": "hard"} for n in (0, 1)]


def test_two_possible_rewards_are_both_named():
    write(Path("a.jsonl"), [{"prompt": "p", "score": 0.2, "passed": True}])
    with pytest.raises(
        rf.RlgroupError, match=r"score \(e.g. 0.2\), passed .*--column reward=score"
    ):
        rf.read("a.jsonl")


def test_nan_is_no_second_reward_field():
    write(Path("a.jsonl"), [{"prompt": "p", "reward": value} for value in (float("nan"), 1)])
    assert rollouts("a.jsonl")["reward"].is_nan().to_list() == [True, False]


@pytest.mark.long
def test_a_field_that_appears_or_changes_type_late():
    rows = [{"prompt": "p", "reward": 1}] * 3000 + [
        {"prompt": "p", "reward": v, "step": "7"} for v in (0.5, True)
    ]
    assert rollouts(write(Path("a.jsonl"), rows)).select("reward", "step").tail(3).rows() == [
        (1, None),
        (0.5, 7),
        (1, 7),
    ]


@pytest.mark.long
def test_runs_stay_apart_and_other_files_are_listed():
    for name in ("exp1", "exp2"):
        write(Path(f"all/{name}/rollouts/1.jsonl"), verl(1))
    write(Path("all/exp1/metrics.jsonl"), [{"host": "a", "gpus": 8}])
    Path("all/notes.md").write_text("Notes")
    result = json.loads(rlgroup("audit", "all", "--json").out)
    assert [(run["run_id"], run["groups"]) for run in result["runs"]] == [("exp1", 4), ("exp2", 4)]
    assert sorted(Path(path).name for path in result["passed_over"]) == [
        "metrics.jsonl",
        "notes.md",
    ]
    assert len(rollouts("all/*/rollouts/*.jsonl")) == 32


@pytest.mark.long
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("auto", "aaaabbbb"),
        ("prompt", "aabbaabb"),
        ("task", "abababab"),
        ("position:2", "aabbccdd"),
        ("cycle:4", "abcdabcd"),
        ("meta.seed", "aaabbbcc"),
    ],
)
def test_regrouping_a_store_needs_no_logs(rule, expected):
    rows = [
        {
            "group_id": n // 4,
            "prompt": str(n // 2 % 2),
            "task_id": n % 2,
            "meta": {"seed": n // 3},
            "reward": n,
        }
        for n in range(8)
    ]
    rlgroup("audit", write(Path("a.jsonl"), rows), "--out", "o", "--no-report")
    Path("a.jsonl").unlink()
    assert (
        rlgroup("audit", "o", "--group-by", rule, "--fail-on", "never", "--no-report").status == 0
    )
    ids = pl.read_parquet("o/rollouts.parquet")["group_id"]
    letters = dict(zip(ids.unique(maintain_order=True), "abcd", strict=False))
    assert "".join(letters[name] for name in ids) == expected


def test_rollouts_without_a_key_are_never_grouped():
    run = rf.read(
        pl.DataFrame({"group_id": ["g", None, None, "g"], "reward": [1.0, 0.0, 0.0, 0.0]})
    )
    assert run.groups.collect()["n_rollouts"].to_list() == [1, 1, 2]


def test_no_text_stores_none():
    rows = [row | {"gts": "secret", "note": {"quote": "secret"}} for row in verl(1)]
    write(Path("logs/1.jsonl"), [*rows, '{"input": "secret\n'])
    rlgroup("audit", "logs", "--out", "o")
    rlgroup("audit", "logs", "--out", "o", "--no-text")
    for path in filter(Path.is_file, Path("o").rglob("*")):
        content = path.read_bytes()
        text = (
            pl.read_parquet(content).write_json()
            if content.startswith(b"PAR1")
            else content.decode()
        )
        # Our own macro that masks secrets has that word, whatever the log says.
        assert "secret" not in text.replace(define_mask_macro(), ""), path
    assert len(pl.read_parquet("o/groups.parquet")) == 4


def test_a_row_of_units_is_no_rollout():
    Path("a.csv").write_text("prompt,reward,time\n,,ms\np,1,20\n")
    run = rf.read("a.csv")
    assert (len(run.rollouts.collect()), run.rejects.collect()["source_line"].to_list()) == (1, [2])


def unlabelled(**fields):
    return [{k: v for k, v in row.items() if k != "group_id"} | fields for row in table(2)]


@pytest.mark.parametrize(
    "rows",
    first_is_quick(
        [
            [row | {"global_step": row["step"], "step": n} for n, row in enumerate(unlabelled())],
            [row | {"step": f"step_{row['step']}"} for row in unlabelled()],
            [row | {"status": "passed" if row["reward"] else "failed"} for row in unlabelled()],
            unlabelled(task="gsm8k"),
            unlabelled(group="ablation-A"),
            [
                {"step": group[0]["step"], "prompt": group[0]["prompt"]}
                | {
                    "completions": [r["response"] for r in group],
                    "rewards": [r["reward"] for r in group],
                }
                for group in (table(2)[n : n + 4] for n in range(0, 32, 4))
            ],
        ]
    ),
    ids=["episode step", "named step", "test status", "dataset", "experiment", "row per group"],
)
def test_names_that_mislead(rows):
    run = rf.read(write(Path("a.jsonl"), rows))
    assert run.groups.select("step", "n_rollouts").collect().rows() == [(1, 4)] * 4 + [(2, 4)] * 4
    assert rf.audit(run).findings.filter(status="flagged").is_empty()


@pytest.mark.long
def test_guessed_fields_are_shown():
    write(
        Path("a.jsonl"), [{"question": "q", "score": 1, "is_eval": flag} for flag in (True, False)]
    )
    assert (
        "reward from score, prompt from question, split from is_eval"
        in rlgroup("audit", "a.jsonl").words
    )
    assert rollouts("a.jsonl")["split"].to_list() == ["validation", "train"]


def test_a_reward_in_parts_is_a_question():
    write(Path("a.jsonl"), [{"prompt": "p", "reward": {"accuracy": 1, "format": 0}}])
    assert re.search(r"reward.accuracy \(.*\), reward.format", rlgroup("audit", "a.jsonl").err)


@pytest.mark.long
@pytest.mark.parametrize(
    ("uid", "group_by", "groups"),
    [("p{0}_{1}_0", None, 4), ("math_1_{0}", None, 4), ("gsm8k_{0}_{1}", "prompt", 4)],
)
def test_a_verl_uid_that_only_ends_in_numbers_merges_no_rows(uid, group_by, groups):
    rows = [row | {"uid": uid.format(n // 4, n % 4)} for n, row in enumerate(verl(1))]
    run = rf.read(write(Path("1.jsonl"), rows), group_by=group_by)
    assert run.groups.collect()["n_rollouts"].to_list() == [4] * groups


@pytest.mark.long
def test_turns_with_different_rewards_are_noted():
    rows = [{"rollout_id": "r", "prompt": "p", "turn": n, "reward": 1 - n} for n in (0, 1)]
    assert "the turns' rewards differ" in rlgroup("audit", write(Path("a.jsonl"), rows)).words


VALUES = {
    "reward": [[0.0, 1.0, None, float("nan")], [0, 1], [True, False], ["0,5", "n/a", "high"]],
    "prompt": [["p", "q", "", None], [1, 2]],
    "Completion": [["a", "é", "", None]],
    "step": [[1, 2, None], [1.0, 1.5, float("nan")], ["step_3", "4"]],
    "group_id": [["g", "", None], [1, 2], [1.0, float("nan")]],
    "split": [["train", "test", "other", None]],
    "status": [["ok", "failed", "running"]],
    "masked": [[True, False, None], [0, 1]],
    "response_tokens": [[3, None], ["many", "4"]],
    "gts": [["4", None], [4, 5]],
    "format_reward": [[0.5, 1e-7, None, float("inf")], [1, 2**60], ["1", "good"]],
    "note": [["x", None], [1e21, 0.1], [True]],
}


@pytest.mark.parametrize("seed", first_is_quick(range(40)))
def test_typed_columns_give_what_their_rows_give(seed, monkeypatch):
    rng = random.Random(seed)
    names = ["reward", "prompt", *rng.sample(list(VALUES)[2:], rng.randint(0, 6))]
    # The first kind of each column is the usual one, which the columnar path takes.
    kinds = {name: rng.choice(VALUES[name] if seed % 2 else VALUES[name][:1]) for name in names}
    frame = pl.DataFrame({name: rng.choices(kind, k=6) for name, kind in kinds.items()})
    frame = frame.with_columns(rollout_id=pl.int_range(6)) if seed % 4 == 0 else frame
    whole = rf.read(frame, no_text=seed % 3 == 0)
    monkeypatch.setattr(Table, "parse_columns", Format.parse_columns)
    by_row = rf.read(frame, no_text=seed % 3 == 0)
    for name in ("rollouts", "rejects"):
        assert_frame_equal(getattr(whole, name).collect(), getattr(by_row, name).collect())


def test_a_typed_table_is_not_read_row_by_row(monkeypatch):
    monkeypatch.setattr(Table, "parse", None)
    FRAME.write_parquet("a.parquet")
    assert rollouts("a.parquet").select(FRAME.columns).equals(FRAME)


def test_one_bad_byte_in_a_csv_costs_its_row_alone():
    Path("a.csv").write_bytes(
        "prompt,response,reward\ncafé,a,1\ncafé,b,0\ncafé,#,0\n".encode().replace(b"#", b"\xff")
    )
    run = rf.read("a.csv")
    assert run.rollouts.collect()["prompt"].to_list() == ["café"] * 2
    assert run.rejects.select("source_line", "reason").collect().rows() == [(4, "not UTF-8")]


def test_csv_rows_that_end_in_a_carriage_return_keep_line_breaks_in_cells():
    Path("log.csv").write_bytes(b'prompt,response,reward\rp,"a\nb",1\rp,c,0\r')
    rows = rf.read("log.csv").rollouts.select("response", "reward").collect().rows()
    assert rows == [("a\nb", 1.0), ("c", 0.0)]
