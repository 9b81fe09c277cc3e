"""Moving, rotating, compressing and copying logs changes no count."""

import gzip
import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import polars as pl
import pytest
from logs import as_json, changed, first_is_quick, rlgroup, verl, write

import rlgroup_frames as rf

# How rows are counted does not depend on the checks.
ONE_CHECK = {"select": ["duplicate-rollouts"]}


def step(number, run="a"):
    """Twelve rollouts in three groups."""
    return [row | {"output": f"{row['output']} by {run}"} for row in verl(number, 3)]


def write_step_files(folder, steps=(1, 2, 3, 4), run="a"):
    for number in steps:
        write(Path(folder, f"{number}.jsonl"), step(number, run))


def gzip_file(path):
    target = Path(f"{path}.gz")
    target.write_bytes(gzip.compress(Path(path).read_bytes()))
    Path(path).unlink()
    return target


def audit_logs(*paths, **settings):
    """Audit into the store, and return the number of rollouts in each run."""
    rf.audit(list(paths) or "logs", out="store", report=False, **(ONE_CHECK | settings))
    return dict(Counter(pl.read_parquet("store/rollouts.parquet")["run_id"]))


def read_notes():
    return " ".join(json.loads(Path("store/audit.json").read_bytes())["update"]["notes"])


@pytest.mark.parametrize("archive", first_is_quick(["logs/old", "logs/2026/cold", "elsewhere"]))
def test_files_that_are_archived_stay_in_their_run(archive):
    write_step_files("logs")
    audit_logs()
    Path(archive).mkdir(parents=True)
    for name in ("1.jsonl", "2.jsonl"):
        gzip_file(Path("logs", name).rename(Path(archive, name)))
    assert audit_logs("logs", archive) == {"logs": 48}
    write_step_files(archive, [5])  # written and archived between two audits
    assert audit_logs("logs", archive) == {"logs": 60}


def test_a_folder_is_moved_and_its_files_compressed():
    write_step_files("logs")
    audit_logs()
    for path in list(Path("logs").rename("moved").iterdir()):
        gzip_file(path)
    assert audit_logs("moved") == {"moved": 48}


@pytest.mark.long
def test_a_log_grows_and_is_renamed():
    log = write(Path("logs/rollouts.jsonl"), step(1) + step(2))
    audit_logs()
    write(log, step(3), "a").rename("logs/rollouts.jsonl.1")
    assert audit_logs() == {"logs": 36}


@pytest.mark.long
@pytest.mark.parametrize("kept", [True, False])
def test_a_log_is_compressed_and_a_new_one_begun(kept):
    log = write(Path("logs/rollouts.jsonl"), step(1) + step(2) + step(3))
    audit_logs()
    packed = gzip_file(log)
    write(log, step(4))
    if not kept:
        packed.unlink()
    assert audit_logs() == {"logs": 48}
    assert ("earlier rows are kept" in read_notes()) is not kept
    assert audit_logs() == {"logs": 48}


def test_a_log_rotated_in_the_middle_of_a_step_keeps_its_groups_and_ids_apart():
    log = write(Path("logs/rollouts.jsonl"), step(1) + step(2)[:6])
    audit_logs()
    write(log, step(2)[6:] + step(3))
    assert audit_logs() == {"logs": 36}
    run = rf.read("store")
    assert run.groups.collect()["n_rollouts"].to_list() == [4] * 9
    assert not run.rollouts.select("step", "rollout_id").collect().is_duplicated().any()


def test_the_steps_that_a_resumed_trainer_supersedes_are_kept_apart():
    log = write(Path("logs/rollouts.jsonl"), [row for n in (1, 2, 3, 4) for row in step(n)])
    audit_logs()
    write(log, step(3, "the resumed trainer"))
    audit_logs()
    rows = pl.read_parquet("store/rollouts.parquet")
    authors = rows.select("run_id", "step", pl.col("response").str.extract("by (.*)")).rows()
    assert Counter(authors) == {
        ("logs", 1, "a"): 12,
        ("logs", 2, "a"): 12,
        ("logs", 3, "the resumed trainer"): 12,
        ("logs~launch1", 3, "a"): 12,
        ("logs~launch1", 4, "a"): 12,
    }
    assert "kept as the run logs~launch1" in read_notes()


@pytest.mark.long
def test_step_files_that_a_new_launch_has_not_reached_go_with_the_old_one():
    write_step_files("logs")
    audit_logs()
    write_step_files("logs", [5])  # no audit saw this before the restart
    os.utime("logs/5.jsonl", (1, 1))
    write_step_files("logs", [1, 2], run="b")
    assert audit_logs() == {"logs": 24, "logs~launch1": 60}
    write_step_files("logs", [3], run="b")
    assert audit_logs() == {"logs": 36, "logs~launch1": 60}


@pytest.mark.long
def test_a_new_launch_under_other_file_names_is_a_new_run():
    write(Path("logs/dump-0412.jsonl"), step(1) + step(2) + step(3))
    audit_logs()
    shutil.rmtree("logs")
    write(Path("logs/dump-0413.jsonl"), step(1, "b"))
    assert audit_logs() == {"logs": 12, "logs~launch1": 36}


@pytest.mark.long
def test_a_relaunch_of_one_model_leaves_its_neighbor_whole():
    for name in ("qwen2.5", "qwen3"):
        log = write(Path(f"logs/{name}.jsonl"), step(1, name) + step(2, name))
    audit_logs()
    write(log, step(1, "again"))
    assert audit_logs() == {"qwen2.5": 24, "qwen3": 12, "qwen3~launch1": 24}


@pytest.mark.long
def test_a_late_worker_is_no_new_launch():
    for number in (1, 2):
        write(Path(f"logs/step_{number}_aaaaa{number}.jsonl"), step(number))
    write(Path("logs/step_1_bbbbbb.jsonl"), step(1, "b"))
    audit_logs()
    shutil.rmtree("logs")
    write(Path("logs/step_2_cccccc.jsonl"), step(2, "b"))
    assert audit_logs() == {"logs": 48}


@pytest.mark.long
def test_a_step_that_is_graded_again_leaves_the_later_ones_in_the_run():
    write_step_files("logs")
    audit_logs()
    write(Path("logs/2.jsonl"), changed(step(2), [0], score=0.5))
    assert audit_logs() == {"logs": 48, "logs~launch1": 12}


@pytest.mark.long
def test_a_relaunch_is_told_apart_in_each_run_that_a_file_names():
    def rows(name, author, steps):
        return [
            {"run_id": name, "step": s, "prompt": "p", "response": f"{author}{s}{n}", "reward": n}
            for s in steps
            for n in range(4)
        ]

    log = write(Path("logs/all.jsonl"), rows("x", "a", [1, 2]) + rows("y", "b", [1, 2]))
    audit_logs()
    write(log, rows("x", "c", [1]) + rows("y", "b", [1, 2]))
    assert audit_logs() == {"x": 4, "x~launch1": 8, "y": 8}


def test_overlapping_pieces_of_a_step_count_once():
    rows = step(1) + step(2) + step(3)
    log = write(Path("logs/rollouts.jsonl"), rows[:20])
    audit_logs()
    write(log, rows[15:])
    assert audit_logs() == {"logs": 36}
    assert json.loads(Path("store/audit.json").read_bytes())["lines"]["read"] == 36
    stored = pl.read_parquet("store/rollouts.parquet")
    assert sorted(stored["response"]) == sorted(row["output"] for row in rows)


@pytest.mark.long
def test_a_copy_of_the_newest_step_counts_once_where_only_names_give_steps():
    for number in (10, 20, 30):
        rows = [{"prompt": "p", "response": f"{number} {n}", "reward": n} for n in range(4)]
        shutil.copy(write(Path(f"logs/iter_{number}.jsonl"), rows), "logs/newest.jsonl")
        if number > 10:
            assert audit_logs() == {"logs": 4 * number // 10}


@pytest.mark.long
def test_step_files_are_joined_into_one():
    write_step_files("logs")
    audit_logs()
    write(Path("logs/all.jsonl"), [row for n in (1, 2, 3, 4) for row in step(n)])
    assert audit_logs() == {"logs": 48}
    for number in (1, 2, 3, 4):
        Path(f"logs/{number}.jsonl").unlink()
    assert audit_logs() == {"logs": 48}


@pytest.mark.long
@pytest.mark.parametrize("shared", [1, 3])
@pytest.mark.parametrize("deleted", [True, False])
def test_two_runs_with_one_seed_stay_two(shared, deleted):
    write_step_files("runs/a")
    audit_logs("runs")
    if deleted:
        shutil.rmtree("runs/a")
    write_step_files("runs/b", range(1, shared + 1))
    assert audit_logs("runs/b") == {"a": 48, "b": 12 * shared}
    assert "same seed" in read_notes()
    write_step_files("runs/b", range(shared + 1, 6), run="b")
    assert audit_logs("runs") == {"a": 48, "b": 60}
    assert pl.read_parquet("store/rollouts.parquet")["response"].str.ends_with(
        "by b"
    ).sum() == 12 * (5 - shared)


@pytest.mark.long
def test_a_new_run_takes_the_folder_of_one_that_was_moved():
    write_step_files("runs/latest")
    audit_logs("runs")
    Path("runs/latest").rename("runs/first")
    write_step_files("runs/latest", [1], run="b")
    assert audit_logs("runs") == {"first": 48, "latest": 12}


@pytest.mark.long
def test_a_trainer_goes_on_in_a_folder_that_was_emptied():
    write_step_files("runs/live")
    audit_logs("runs")
    Path("runs/live").rename("runs/cold")
    audit_logs("runs")
    write_step_files("runs/live", [5])
    assert audit_logs("runs") == {"live": 60}


def test_equal_samples_in_files_of_their_own_are_no_copies():
    for name in ("rank0", "rank1"):
        write(Path(f"logs/{name}.jsonl"), step(1))
    for name in ("out_1", "out_2"):
        write(Path(f"logs/{name}.jsonl"), step(2)[:1])
    assert audit_logs() == {"logs": 26}


@pytest.mark.long
def test_a_rerun_with_the_same_seed_takes_the_folder_of_one_that_was_moved():
    write_step_files("runs/r", [1, 2, 3])
    audit_logs("runs")
    Path("runs/r").rename("runs/r_old")
    write_step_files("runs/r", [1])
    write_step_files("runs/r", [2], run="b")
    assert audit_logs("runs") == {"r_old": 36, "r": 24}


@pytest.mark.long
def test_a_shuffled_step_is_cut_in_two_and_its_first_file_is_gone():
    second = step(2)
    log = write(Path("logs/rollouts.jsonl"), step(1) + second[::2])
    audit_logs()
    write(log, second[1::2] + step(3))
    assert audit_logs() == {"logs": 36}


@pytest.mark.long
@pytest.mark.parametrize("prompt", ["other", "first"])
def test_without_steps_a_new_file_in_the_old_place_is_a_new_launch(prompt):
    log = write(Path("logs/a.jsonl"), [{"prompt": "first", "reward": n} for n in range(4)])
    audit_logs()
    log.unlink()
    write(log, [{"prompt": prompt, "reward": n + 0.5} for n in range(4)])
    assert audit_logs() == {"logs": 4, "logs~launch1": 4}


@pytest.mark.long
def test_a_log_is_rotated_and_compressed_while_a_setting_changes():
    log = write(Path("logs/rollouts.jsonl"), [row | {"judge": 0.5} for row in step(1)])
    audit_logs()
    gzip_file(log.rename("logs/rollouts.jsonl.1"))
    assert audit_logs(columns={"reward": "judge"}) == {"logs": 12}


@pytest.mark.long
def test_a_log_is_split_and_a_piece_grows():
    whole = write(Path("logs/rollouts.jsonl"), step(1) + step(2))
    audit_logs()
    write_step_files("logs", [1, 2])
    assert audit_logs() == {"logs": 24}
    whole.unlink()
    write(Path("logs/2.jsonl"), step(3), "a")
    assert audit_logs() == {"logs": 36}


@pytest.mark.long
def test_rotation_makes_no_finding_new():
    log = write(Path("logs/rollouts.jsonl"), changed(step(1), [0], score=float("nan")))
    options = ["audit", "logs", "--out", "store", "--only-new", "--no-report"]
    assert rlgroup(*options).status == 1
    log.rename("logs/rollouts.jsonl.1")
    write(log, step(2))
    assert rlgroup(*options).status == 0


class Trainer:
    """A run's logs, and the steps that an audit has seen, which must stay whatever happens."""

    def __init__(self, name, rng):
        self.name, self.rng, self.folder = name, rng, Path("runs", name)
        self.holds, self.seen, self.steps, self.names = {}, set(), 0, 0
        self.append()

    def append(self):
        self.steps += 1
        # Both runs have one seed, and so one first step.
        write(
            self.folder / "rollouts.jsonl",
            step(self.steps, self.name if self.steps > 1 else ""),
            "a",
        )
        self.holds.setdefault("rollouts.jsonl", set()).add(self.steps)

    def pick(self):
        return self.rng.choice(sorted(self.holds))

    def unused(self, pattern, old):
        self.names += 1
        return pattern.format(self.names) + (".gz" if old.endswith(".gz") else "")

    def put(self, old, new, how=shutil.move):
        (self.folder / new).parent.mkdir(exist_ok=True)
        how(self.folder / old, self.folder / new)
        self.holds[new] = set(self.holds[old] if how is shutil.copy else self.holds.pop(old))

    def rename(self):
        self.put(old := self.pick(), self.unused("saved-{}.jsonl", old))

    def archive(self):
        self.put(old := self.pick(), self.unused("cold/saved-{}.jsonl", old))

    def copy(self):
        self.put(old := self.pick(), self.unused("backup-{}.jsonl", old), shutil.copy)

    def rotate(self):
        if "rollouts.jsonl" in self.holds:
            self.put("rollouts.jsonl", self.unused("rollouts.jsonl.{}", ""))
        self.append()

    def compress(self):
        if not (old := self.pick()).endswith(".gz") and f"{old}.gz" not in self.holds:
            gzip_file(self.folder / old)
            self.holds[f"{old}.gz"] = self.holds.pop(old)

    def delete(self):
        if len(self.holds) > 1:
            (self.folder / (old := self.pick())).unlink()
            del self.holds[old]

    def move(self):
        self.names += 1
        self.folder = self.folder.rename(f"runs/{self.name}{self.names}")


@pytest.mark.long
@pytest.mark.parametrize("seed", range(int(os.environ.get("RLGROUP_SEEDS", 8))))
def test_each_runs_rollouts_equal_a_plain_count(seed):
    rng = random.Random(seed)
    trainers = [Trainer(name, rng) for name in "ab"]
    changes = ["append", "rename", "archive", "copy", "rotate", "compress", "delete", "move"]
    history = []
    for _ in range(12):
        audit = rf.audit("runs", out="store", report=False, select=["unreadable-lines"])
        for trainer in trainers:
            trainer.seen.update(*trainer.holds.values())
        expected = {(t.folder.name, number): 12 for t in trainers for number in t.seen}
        stored = Counter(pl.read_parquet("store/rollouts.parquet").select("run_id", "step").rows())
        assert stored == expected, history
        assert as_json(audit)["lines"]["read"] == stored.total()
        for trainer in trainers:
            history.append((trainer.name, change := rng.choice(changes)))
            getattr(trainer, change)()
