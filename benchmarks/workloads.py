"""What is measured. Each ratio is a line's time over that of the first line under its title."""

import time
from functools import partial

import awkward
import enlarge
import generate
import viewing
from bench import GROUPS, baseline, rlgroup
from measuring import ROOT, Measure, python, require_answer, show, size_of

TRIPLETS = "select count(*) from triplets"


def text(bench):
    logs = bench.logs(generate.verl)
    contestants = {
        "rlgroup": partial(bench.audit, logs, "--no-report"),
        "rlgroup --no-text": partial(bench.audit, logs, "--no-report", "--no-text"),
        **{name: partial(baseline, name, logs) for name in ("pandas_text", "duckdb_text")},
    }
    bench.race(f"Text logs ({_gigabytes(logs)})", contestants)


def tokens(bench):
    logs = bench.logs(generate.agent_lightning)
    _against_script(bench, f"Token events ({_gigabytes(logs)})", logs, "json_dedup", TRIPLETS)


def nemo(bench):
    logs = bench.logs(generate.nemo_rl)
    _against_script(bench, f"NeMo RL dumps ({_gigabytes(logs)})", logs, "json_nemo")


def stored(bench):
    logs = bench.logs(generate.stored)
    bench.race(
        f"group_stats and advantages on {bench.size // 100:,} rows",
        {name: partial(baseline, name, logs) for name in ("ours_stored", "pandas_stored")},
    )


def table(bench):
    count = bench.scaled(1_000_000)
    logs = bench.logs(awkward.short_rows, count)
    _against_script(bench, f"One Parquet table of {count:,} short rows", logs, "pandas_table")


def runs(bench):
    count = bench.scaled(100)
    layouts = {"as one run": awkward.small_runs_as_one, "apart": awkward.small_runs}
    contestants = {
        name: partial(bench.audit, bench.logs(layout, count), "--no-report")
        for name, layout in layouts.items()
    }
    bench.race(f"{count} runs of 32 rollouts", contestants)


def torn(bench):
    count = bench.scaled(2000)
    few, many = (bench.logs(awkward.torn_files, n) for n in (count, 2 * count))
    title = f"{count:,} files with a torn last line"
    ours = bench.race(title, {"rlgroup": partial(bench.audit, few, "--no-report")})["rlgroup"]
    measures = [bench.audit(many, "--no-report") for _ in range(bench.repeats)]
    show("twice the files", measures, against=ours)


def fields(bench):
    count = bench.scaled(20_000)
    uniform = bench.logs(awkward.uniform_fields, count)
    random = bench.logs(awkward.random_fields, count)
    contestants = {
        "uniform": partial(bench.audit, uniform, "--no-report"),
        "at random": partial(bench.audit, random, "--no-report"),
    }
    bench.race(f"{count:,} rows with 12 more fields", contestants)


def large_text(bench):
    small = bench.logs(generate.verl)
    large = bench.folder(f"{small.name}-enlarged", partial(enlarge.verl, small))
    groups, total = (enlarge.COPIES * n for n in baseline("duckdb_text", small).answer)
    step = 1 + enlarge.COPIES * len(list(small.iterdir()))
    added = large / f"{step}.jsonl"
    added.unlink(missing_ok=True)
    first = _large_run(bench, "text", large, GROUPS, (groups, total))

    def look():
        return rlgroup("watch", large, "--out", bench.store, "--once", statuses=(0, 1))

    look()  # A watch is already running when the step comes.
    alone = bench.folder(
        f"{small.name}-next", partial(enlarge.verl_step, small / "1.jsonl", step=step)
    )
    more_groups, more = baseline("duckdb_text", alone).answer
    added.write_bytes((alone / added.name).read_bytes())
    time.sleep(3)  # the times of a fresher file are not trusted
    later = [bench.with_answer(look())]
    added.unlink()
    require_answer("watch", later, (groups + more_groups, total + more))
    show("watch, a new step", later, against=first)


def large_tokens(bench):
    small = bench.logs(generate.agent_lightning)
    large = bench.folder(f"{small.name}-enlarged", partial(enlarge.agent_lightning, small))
    (triplets,) = baseline("duckdb_dedup", small).answer
    _large_run(bench, "token events", large, TRIPLETS, (enlarge.COPIES * triplets,))


def start_up(bench):
    times = range(3 * bench.repeats)
    polars = [python("-c", "import polars") for _ in times]
    print("\nStart-up, and the time that the report adds")
    show("import polars", polars, against=polars)
    show("--help", [rlgroup("--help") for _ in times], against=polars)
    small, large = ROOT / "notebooks/data/trl-shaped", bench.logs(generate.verl)
    for name, logs in {"864 rollouts": small, _gigabytes(large): large}.items():
        bench.audit(logs, "--no-report")
        again = ["audit", bench.store, "--fail-on", "never"]
        pairs = [(rlgroup(*again), rlgroup(*again, "--no-report")) for _ in times]
        added = [Measure(a.seconds - b.seconds, a.megabytes) for a, b in pairs]
        show(f"report, {name}", added, against=polars)


def _against_script(bench, title, logs, script, query=GROUPS):
    contestants = {
        "rlgroup": partial(bench.audit, logs, "--no-report", query=query),
        script: partial(baseline, script, logs),
    }
    bench.race(title, contestants)


def _large_run(bench, kind, logs, query, expected):
    """One audit with its report, however many repeats were asked for. It leaves its store."""
    print(f"\nOne run of {kind}, with the report ({_gigabytes(logs)})")
    ours = [bench.audit(logs, query=query)]
    require_answer("rlgroup", ours, expected)
    show("rlgroup", ours, against=ours)
    return ours


def _gigabytes(logs):
    return f"{size_of(logs) / 1e9:.3g} GB"


_ALL = [text, tokens, nemo, stored, table, runs, torn, fields]
_ALL += [large_text, large_tokens, start_up, viewing.viewer]
WORKLOADS = {workload.__name__: workload for workload in _ALL}
