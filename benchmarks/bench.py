"""The contestants (this checkout and the baselines), their logs, and a race."""

import json
import shutil
import time
from pathlib import Path

from measuring import ROOT, python, require_answer, show, size_of

GROUPS = "select count(*), sum(reward_mean) from groups"


class Bench:
    def __init__(self, options):
        self.data, self.repeats = options.data.resolve(), options.repeats
        self.size = int(options.gigabytes * 1e9)
        self.store = self.data / "store"

    def scaled(self, count):
        """A count that is meant for a size of 1 GB, at the size that was asked for."""
        return max(4, count * self.size // 10**9)

    def folder(self, name, fill):
        """A folder of the data folder, which `fill` writes the first time."""
        folder = self.data / name
        if not folder.exists():
            partial = self.data / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            fill(partial)
            partial.rename(folder)
            time.sleep(3)  # the times of a fresher file are not trusted
        # Otherwise whoever runs first would pay for the disk.
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass
        return folder

    def logs(self, generator, size=None):
        size = size or self.size
        return self.folder(f"{generator.__name__}-{size}", lambda folder: generator(folder, size))

    def audit(self, logs, *flags, query=GROUPS):
        """Audit into an empty store. The answer is what `query` finds there afterwards."""
        shutil.rmtree(self.store, ignore_errors=True)
        arguments = ["audit", logs, "--out", self.store, "--fail-on", "never", *flags]
        return self.with_answer(rlgroup(*arguments), query)

    def with_answer(self, measure, query=GROUPS):
        (row,) = json.loads(rlgroup("sql", self.store, query, "--json").output)
        return measure._replace(answer=tuple(row.values()), store_bytes=size_of(self.store))

    def race(self, title, contestants):
        """Run each in turn, so that all meet the same machine. All must answer as the first."""
        runs = {name: [] for name in contestants}
        for _ in range(self.repeats):
            for name, run in contestants.items():
                runs[name].append(run())
        first = next(iter(runs.values()))
        print(f"\n{title}")
        for name, measures in runs.items():
            require_answer(name, measures, first[0].answer)
            show(name, measures, against=first)
        return runs


def rlgroup(*arguments, **options):
    return python("-m", "rlgroup_frames", *arguments, **options)


def baseline(name, logs, *arguments):
    measure = python(ROOT / "benchmarks/baselines.py", name, logs, *arguments)
    return measure._replace(answer=tuple(json.loads(measure.output)))
