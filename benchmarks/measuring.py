"""Time a whole process, compare answers, and print the figures."""

import math
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parent.parent


class Measure(NamedTuple):
    seconds: float
    megabytes: float
    output: str = ""
    answer: tuple = ()
    store_bytes: int = 0


def python(*arguments, statuses=(0,)):
    """Wall time, and the peak of the resident memory of a process and its children together."""
    command = [sys.executable, "-P", *map(str, arguments)]
    # An installed package has its bytecode cached, so compiling the source must not be timed.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=output, env=environment)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            for _ in range(20):
                time.sleep(0.005 * (process.poll() is None))
        elapsed = time.perf_counter() - start
        if process.returncode not in statuses:
            sys.exit(f"{command} failed")
        output.seek(0)
        return Measure(elapsed, peak / 1e6, output.read())


def size_of(folder):
    """A file with several hard links counts once."""
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def require_answer(name, measures, expected):
    for measure in measures:
        pairs = zip(measure.answer, expected, strict=True)
        if not all(math.isclose(a, b, rel_tol=1e-9) for a, b in pairs):
            sys.exit(f"{name} answers {measure.answer} instead of {expected}")


def seconds(measures):
    return median(measure.seconds for measure in measures)


def show(name, measures, against):
    """The median time, the peak memory, the time over that of `against`, and the store's size."""
    peak, ratio = max(m.megabytes for m in measures), seconds(measures) / seconds(against)
    line = f"  {name:<30}{seconds(measures):7.2f} s {peak:6.0f} MB {ratio:8.3f}×"
    if stored := measures[0].store_bytes:
        line += f"   store {stored / 1e6:,.1f} MB"
    print(line, flush=True)
