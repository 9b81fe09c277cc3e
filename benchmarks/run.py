"""Time whole processes beside their baselines, and check that they give the same answers.

python benchmarks/run.py [--gigabytes 1] [--repeats 3] [--data FOLDER] [WORKLOAD...]
"""

import argparse
import json
import math
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import generate
import psutil

HERE = Path(__file__).parent
RLGROUP = [sys.executable, "-m", "rlgroup_frames"]
GROUPS = "select count(*), sum(reward_mean) from groups"


class Measure(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def measure(command):
    """Wall time, and the peak of the resident memory of a process and its children together."""
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=output)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children()]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            for _ in range(20):
                time.sleep(0.005 * (process.poll() is None))
        seconds = time.perf_counter() - start
        if process.returncode:
            sys.exit(f"{command} failed")
        output.seek(0)
        return Measure(seconds, peak / 1e6, output.read())


class Bench:
    def __init__(self, options):
        self.data, self.repeats = options.data, options.repeats
        self.size, self.store = int(options.gigabytes * 1e9), options.data / "store"

    def logs(self, kind, times=1):
        folder = self.data / f"{kind}-{self.size * times}"
        if not folder.exists():
            partial = self.data / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            getattr(generate, kind)(partial, self.size * times)
            partial.rename(folder)
            time.sleep(3)  # the times of a fresher file are not trusted
        return folder

    def audit(self, logs, *flags, fresh=True):
        if fresh:
            shutil.rmtree(self.store, ignore_errors=True)
        return measure([*RLGROUP, "audit", logs, "--out", self.store, "--fail-on", "never", *flags])

    def answer(self, query):
        (row,) = json.loads(measure([*RLGROUP, "sql", self.store, query, "--json"]).output)
        return list(row.values())

    def race(self, title, ours, answer, logs, baselines):
        """Alternate between ours and each baseline, so that both meet the same machine."""
        runs = {name: [] for name in ["rlgroup", *baselines]}
        for _ in range(self.repeats):
            runs["rlgroup"].append(ours())
            for name in baselines:
                runs[name].append(baseline(name, logs))
        expected = answer(runs["rlgroup"][0])
        print(f"\n{title}")
        for name, measures in runs.items():
            given = expected if name == "rlgroup" else json.loads(measures[0].output)
            if not all(
                math.isclose(a, b, rel_tol=1e-9) for a, b in zip(given, expected, strict=True)
            ):
                sys.exit(f"{name} answers {given}, and rlgroup {expected}")
            pairs = zip(measures, runs["rlgroup"], strict=True)
            show(name, measures, median(theirs.seconds / own.seconds for theirs, own in pairs))

    def audits(self, title, kind, flags, query, baselines):
        logs = self.logs(kind)
        self.race(
            title,
            lambda: self.audit(logs, "--no-report", *flags),
            lambda _: self.answer(query),
            logs,
            baselines,
        )

    def tokens(self):
        baselines = ["json_dedup", "polars_dedup", "duckdb_dedup"]
        self.audits(
            "Token events", "agent_lightning", [], "select count(*) from triplets", baselines
        )

    def text(self):
        self.audits("Text logs", "verl", [], GROUPS, ["pandas_text", "polars_text", "duckdb_text"])

    def no_text(self):
        self.audits("Text logs with --no-text", "verl", ["--no-text"], GROUPS, ["pandas_text"])

    def nemo(self):
        self.audits(
            "NeMo RL dumps", "nemo_rl", [], GROUPS, ["json_nemo", "polars_nemo", "duckdb_nemo"]
        )

    def stored(self):
        logs = self.logs("stored")
        self.race(
            "Stored rollouts",
            lambda: baseline("ours_stored", logs),
            lambda ours: json.loads(ours.output),
            logs,
            ["pandas_stored"],
        )

    def scale(self):
        small, large = self.logs("verl"), self.logs("verl", 10)
        added = large / "99999.jsonl"
        runs = {"1×": [], "10×": [], "one new step": []}
        for _ in range(self.repeats):
            added.unlink(missing_ok=True)
            runs["1×"].append(self.audit(small, "--no-report"))
            runs["10×"].append(self.audit(large, "--no-report"))
            generate.verl_steps(large, range(99999, 100000))
            runs["one new step"].append(self.audit(large, "--no-report", fresh=False))
        added.unlink()
        print("\nScale: each against the line above")
        for name, above in zip(runs, ["1×", *runs], strict=False):
            show(name, runs[name], seconds(runs[name]) / seconds(runs[above]))

    def start_up(self):
        def repeated(command):
            return [measure(command) for _ in range(3 * self.repeats)]

        polars = repeated([sys.executable, "-c", "import polars"])
        help_ = repeated([*RLGROUP, "--help"])
        print("\nStart-up: against importing Polars")
        show("import polars", polars, 1)
        show("--help", help_, seconds(help_) / seconds(polars))
        runs = {"report, 864 rollouts": HERE.parent / "notebooks/data/trl-shaped"}
        runs |= {"report, 1×": self.logs("verl"), "report, 10×": self.logs("verl", 10)}
        for name, logs in runs.items():
            self.audit(logs, "--no-report")
            again = [*RLGROUP, "audit", self.store]
            pairs = [
                (measure(again), measure([*again, "--no-report"])) for _ in range(3 * self.repeats)
            ]
            extra = [Measure(a.seconds - b.seconds, a.megabytes, "") for a, b in pairs]
            show(name, extra, seconds(extra) / seconds(polars))


def baseline(name, logs):
    return measure([sys.executable, HERE / "baselines.py", name, logs])


def seconds(measures):
    return median(m.seconds for m in measures)


def show(name, measures, ratio):
    peak = max(m.megabytes for m in measures)
    print(f"  {name:<22}{seconds(measures):7.2f} s {peak:7.0f} MB {ratio:7.2f}×", flush=True)


if __name__ == "__main__":
    workloads = ["tokens", "text", "no_text", "nemo", "stored", "scale", "start_up"]
    parser = argparse.ArgumentParser(usage=__doc__.splitlines()[-1])
    parser.add_argument("workloads", nargs="*", help=", ".join(workloads))
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", type=Path, default=HERE / "data")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(workloads):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    for workload in options.workloads or workloads:
        getattr(Bench(options), workload)()
