"""Whatever happens to a run's files, the store holds each row that an audit saw, once."""

import json
import os
import random
from collections import Counter, defaultdict
from itertools import count
from pathlib import Path

import polars as pl
import pytest
from logs import first_is_quick

from rlgroup_frames._engine.parts import Parts
from rlgroup_frames._ingest import ingest
from rlgroup_frames._settings import Settings
from rlgroup_frames._store.folder import Store
from rlgroup_frames._tables.stored_runs import list_runs
from rlgroup_frames._workers import Workers

STEP_ROWS = 8


class Trainer:
    """Writes rows that name their launch. `files` is the model: the rows in each file."""

    def __init__(self, rng):
        self.rng, self.files, self.on_disk, self.numbers = rng, {}, {}, count(1)
        self.launch, self.step, self.same_prompts = 0, 0, rng.random() < 0.5
        # The launch that wrote each step of the model that is being trained.
        self.lineage = {}
        self.append()

    def next_step(self):
        self.step += 1
        self.lineage[self.step] = self.launch
        asked = 0 if self.same_prompts else self.launch
        return [
            {
                "step": self.step,
                "prompt": f"question {asked} {self.step} {n // 4}",
                "response": f"{self.launch} {self.step} {n}",
                "reward": n % 2,
            }
            for n in range(STEP_ROWS)
        ]

    def go_back(self, step):
        self.launch, self.step = self.launch + 1, step - 1
        self.lineage = {s: launch for s, launch in self.lineage.items() if s < step}

    def pick(self):
        return self.rng.choice(sorted(self.files))

    def delete(self):
        if len(self.files) > 1:
            del self.files[self.pick()]

    def save(self):
        Path("logs").mkdir(exist_ok=True)
        for name in self.on_disk.keys() - self.files.keys():
            Path("logs", name).unlink()
        for name, rows in self.files.items():
            if rows != self.on_disk.get(name):
                Path("logs", name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.on_disk = {name: list(rows) for name, rows in self.files.items()}


class OneFile(Trainer):
    LOG = "train.jsonl"
    CHANGES = ("append", "append", "rotate", "trim", "copy", "delete")

    def __init__(self, rng):
        self.unwritten, self.written = [], []
        super().__init__(rng)

    def append(self):
        """Finish a step, and perhaps begin the next."""
        rows = self.unwritten + self.next_step()
        cut = len(rows) - self.rng.choice([0, 0, 2, 5]) * (self.step > 1)
        self.files.setdefault(self.LOG, []).extend(rows[:cut])
        self.unwritten = rows[cut:]

    def rotate(self):
        if self.LOG in self.files:
            self.files[f"{self.LOG}.{next(self.numbers)}"] = self.files.pop(self.LOG)
        self.append()

    def trim(self):
        rows = self.files[name := self.pick()]
        self.files[name] = rows[self.rng.randrange(len(rows)) :]

    def copy(self):
        self.files[f"train_backup{next(self.numbers)}.jsonl"] = list(self.files[self.pick()])

    def restart(self, step):
        self.go_back(step)
        earlier = [row for row in self.files.get(self.LOG, []) if row["step"] < step]
        self.files[self.LOG] = self.rng.choice([[], earlier]) + self.next_step()
        self.unwritten = []


class Appending(OneFile):
    """A restarted trainer goes on in the same file, perhaps before the first audit."""

    def __init__(self, rng):
        super().__init__(rng)
        for _ in range(4):
            self.append()
        if rng.random() < 0.5:
            self.restart(rng.randint(1, 3))

    def restart(self, step):
        # A file shows a restart only if it has the whole step, and the trainer had gone beyond it.
        steps = Counter(
            row["step"]
            for row in self.files.get(self.LOG, [])
            if row["response"].startswith(f"{self.lineage.get(row['step'])} ")
        )
        if step > self.step - 2 or steps[step] < STEP_ROWS:
            return self.append()
        self.go_back(step)
        self.unwritten = []
        return self.files[self.LOG].extend(self.next_step())


class FilePerStep(Trainer):
    CHANGES = ("append", "append", "rotate", "trim", "copy", "delete")

    def append(self):
        self.newest = self.next_step()
        self.files[f"step_{self.step}.jsonl"] = self.newest

    def rotate(self):
        name = self.pick()
        if name.startswith("step") and name.endswith(".jsonl"):
            self.files[f"{name}.{next(self.numbers)}"] = self.files.pop(name)

    def trim(self):
        rows = self.files[name := self.pick()]
        self.files[name] = rows[self.rng.randrange(len(rows)) :]

    def copy(self):
        self.files["latest.jsonl"] = self.newest

    def restart(self, step):
        self.go_back(step)
        if self.rng.random() < 0.5:
            self.files.clear()
        self.append()


def ingest_logs():
    """The responses in each run of the store, once it has taken in the logs."""
    store = Store.at("store")
    with store.writing():
        manifest, _ = ingest(store, store.manifest(), [], ["logs"], Settings(), Workers(1))
        store.commit(manifest)
    held = {}
    for run in list_runs(store.manifest()):
        parts = Parts(store, run.select(run.steps()))
        rows = parts.narrow(["reward"])
        assert rows["run_id"].unique().to_list() == [run.name]
        held[run.name] = parts.text("response", rows["row"].cast(pl.Int64)).to_list()
    return held


SEEDS = first_is_quick(range(int(os.environ.get("RLGROUP_SEEDS", 40))))


@pytest.mark.parametrize("layout", [OneFile, Appending, FilePerStep])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_store_agrees_with_a_plain_model(layout, seed):
    rng = random.Random(seed)
    trainer, seen, history = layout(rng), set(), []
    for _ in range(12):
        trainer.save()
        seen |= {row["response"] for rows in trainer.files.values() for row in rows}
        held = ingest_logs()
        assert Counter(row for rows in held.values() for row in rows) == Counter(seen), history
        launches = defaultdict(set)
        for run, rows in held.items():
            for launch, step, _ in map(str.split, rows):
                launches[run, step].add(launch)
        assert all(len(found) == 1 for found in launches.values()), history
        lineage = {(str(launch), str(step)) for step, launch in trainer.lineage.items()}
        assert set(held["logs"]) == {r for r in seen if tuple(r.split()[:2]) in lineage}, history
        if rng.random() < 0.25:
            history.append(("restart", step := rng.choice([1, rng.randint(1, trainer.step)])))
            trainer.restart(step)
        else:
            history.append(change := rng.choice(layout.CHANGES))
            getattr(trainer, change)()
