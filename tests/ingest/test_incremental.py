"""A repeated audit parses only what is new, and ends where a fresh one would."""

import json
import random
import shutil
from pathlib import Path

import polars as pl
import pytest
from logs import (
    as_json,
    call,
    changed,
    first_is_quick,
    python,
    reward,
    rlgroup,
    table,
    verl,
    with_advantages,
    write,
)
from simulated import healthy_run
from stores import assert_same

import rlgroup_frames as rf
from rlgroup_frames._engine import affinity, partitions
from rlgroup_frames._ingest import chunks, survey, writer
from rlgroup_frames._io import files


def audit(source="logs", out="store", **options):
    return as_json(rf.audit(source, out=out, report=False, **options))["update"]


def use_small_chunks(patch):
    patch.setattr(chunks, "LEAST_BYTES", 700)
    patch.setattr(chunks, "MOST_BYTES", 3000)
    patch.setattr(writer, "_FRAME_BYTES", 2000)
    patch.setattr(writer, "_PART_BYTES", 9000)


def make_lines(kind, rng, step=None, steps=()):
    if kind == "events":
        rows = [call([1], rollout=f"r{n}") for n in range(6)] if step else []
        for _ in range(rng.randint(1, 12)):
            name, ids = f"r{rng.randrange(6)}", [1, 9, 2, 9, rng.randrange(2)][: rng.randrange(6)]
            rows.append(
                reward(rng.random(), name) if rng.random() < 0.2 else call(ids, rollout=name)
            )
    elif kind == "restarts":
        rows = [row | {"output": str(rng.random())} for n in steps for row in verl(n, 2)]
    else:
        rows = [
            row | {"score": float(rng.random() < 0.5)} for row in verl(step or rng.randint(1, 4), 2)
        ]
    return "".join(json.dumps(row) + "\n" for row in rows) + "noise\n" * (rng.random() < 0.2)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["verl", "events", "restarts"])
@pytest.mark.parametrize("seed", range(3))
def test_incremental_equals_fresh(kind, seed, monkeypatch):
    rng, unwritten = random.Random(seed), {}
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 40)
    # The trainer resumes from step 2, then from step 4, and at last begins again.
    for steps in ([1, 2], [3, 4], [2, 3], [4, 5, 6], [4, 5], [6], [1, 2, 3]):
        name = "train" if kind == "restarts" else rng.randrange(3)
        path = Path("logs", f"{name}.jsonl")
        if not path.exists():
            write(path, [make_lines(kind, rng, 1, steps)])
            unwritten[path] = ""
        else:
            text = unwritten[path] + make_lines(kind, rng, steps=steps)
            cut = rng.choice([len(text), len(text) - 1, rng.randrange(len(text))])
            write(path, [text[:cut]], "a")
            unwritten[path] = text[cut:]
        with monkeypatch.context() as patch:
            use_small_chunks(patch)
            audit()
        shutil.rmtree("fresh", ignore_errors=True)
        audit(out="fresh")
        assert_same("store", "fresh")
    if kind == "restarts":
        runs = set(rf.read("store").rollouts.collect()["run_id"])
        assert runs >= {"logs", "logs~launch1", "logs~launch2"}


@pytest.mark.long
@pytest.mark.parametrize("seed", range(5))
def test_the_result_does_not_depend_on_how_work_is_divided(seed, monkeypatch):
    healthy_run(Path("logs"), seed)
    audit(out="whole")
    monkeypatch.setattr(chunks, "LEAST_BYTES", 20_000)
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 100)
    monkeypatch.setattr(affinity, "SMALL_ROWS", 0)
    audit(out="divided")
    assert_same("whole", "divided")


def test_the_users_polars_settings_are_left_as_they_were():
    with pl.Config(tbl_rows=3):
        before = pl.Config.state()
        audit(write(Path("logs/1.jsonl"), verl(1)))
        assert pl.Config.state() == before


def test_only_new_files_and_tails_are_parsed(monkeypatch):
    monkeypatch.setattr(files, "_CLOCK_TICK_SECONDS", 0)
    first, second = write(Path("logs/1.jsonl"), verl(1)), write(Path("logs/2.jsonl"), verl(2)[:8])
    audit()
    assert audit()["parsed_bytes"] == 0
    before = second.stat().st_size
    write(second, verl(2)[8:], "a")
    third = write(first.with_name("3.jsonl"), verl(3))
    update = audit()
    assert update["parsed_bytes"] == second.stat().st_size - before + third.stat().st_size
    assert (update["unchanged_files"], update["rewritten"]) == (1, [])


@pytest.mark.long
def test_a_step_that_is_rewritten_is_kept_apart():
    path = write(Path("logs/1.jsonl"), verl(1))
    audit()
    write(path, changed(verl(1), range(16), score=0.5))
    words = rlgroup("audit", "logs", "--out", "store", "--no-report").words
    assert "rewritten: logs/1.jsonl" in words and "kept as the run logs~launch1" in words
    rows = pl.read_parquet("store/rollouts.parquet")
    assert rows.filter(run_id="logs")["reward"].to_list() == [0.5] * 16
    assert rows.filter(run_id="logs~launch1")["reward"].to_list() == [r["score"] for r in verl(1)]


@pytest.mark.long
def test_deleted_logs_stay_and_moved_logs_count_once():
    for step in (1, 2, 3):
        write(Path(f"logs/{step}.jsonl"), verl(step))
    audit()
    Path("logs/1.jsonl").unlink()
    assert len(audit()["absent"]) == 1
    write(Path("logs").rename("moved") / "4.jsonl", verl(4))
    assert len(audit("moved")["moved"]) == 1
    assert pl.read_parquet("store/steps.parquet").select("run_id", "step", "n_rollouts").rows() == [
        ("moved", s, 16) for s in (1, 2, 3, 4)
    ]


@pytest.mark.long
def test_a_group_may_span_files():
    rows = with_advantages(table())
    write(Path("logs/rank0.jsonl"), rows[::2])
    audit()
    write(Path("logs/rank1.jsonl"), rows[1::2])
    audit()
    assert pl.read_parquet("store/groups.parquet")["n_rollouts"].to_list() == [4] * 4


@pytest.mark.long
def test_logs_that_another_version_parsed_are_parsed_again(monkeypatch):
    write(Path("logs/1.jsonl"), verl(1))
    audit()
    monkeypatch.setattr(survey, "__version__", "99.0")
    assert audit()["parsed_files"] == 1


@pytest.mark.long
def test_workers_give_the_same_result_from_an_unguarded_script():
    write(Path("logs/1.jsonl"), [row for step in range(30) for row in verl(step)])
    Path("script.py").write_text(
        "import time, rlgroup_frames as rf\n"
        "from rlgroup_frames import _workers\n"
        "from rlgroup_frames._ingest import chunks, writer\n"
        "chunks.LEAST_BYTES = chunks.MOST_BYTES = 2000\n"
        "_workers.cores = lambda: 3\n"
        "flush, own = writer.PartWriter.flush, []\n"
        "writer.PartWriter.flush = lambda self: (own.append(time.sleep(0.5)), flush(self))\n"
        "rf.audit('logs', out='parallel', report=False)\n"
        "print(len(own))\n"
    )
    result = python("script.py")
    assert result.stderr == ""
    assert int(result.stdout) < len(list(Path("parallel/_store/parts").iterdir()))
    audit(out="serial")
    assert_same("parallel", "serial")


@pytest.mark.parametrize("name", first_is_quick(["rollouts.jsonl", "rollouts.parquet"]))
def test_the_text_of_a_file_with_many_steps_is_stored_once(name, monkeypatch):
    monkeypatch.setattr(writer, "_PART_BYTES", 40_000)
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 70)
    rows = pl.DataFrame(
        {"step": n // 12, "group_id": str(n // 4), "response": f"it is {n}", "reward": n % 2 / 1}
        for n in range(240)
    )
    rows.write_parquet(name) if name.endswith("parquet") else rows.write_ndjson(name)
    audit(name, select=["flat-groups"])
    parts = {path.stat().st_ino for path in Path("store/_store/parts").glob("*.rows")}
    published = {path.stat().st_ino for path in Path("store/rollouts.parquet").iterdir()}
    assert len(parts) > 2 and published == parts
    stored = rf.read("store").rollouts.collect()
    assert stored["response"].to_list() == rows["response"].to_list()
    assert stored["source_line"].is_sorted() and stored["source_line"].n_unique() == 240


def test_an_audit_with_nothing_new_keeps_all_that_the_next_step_needs():
    write(Path("logs/1.jsonl"), verl(1, 2))
    kept = []
    for _ in range(2):
        audit()
        kept.append(json.loads(Path("store/manifest.json").read_text())["derived"].keys())
    assert kept[0] == kept[1]
