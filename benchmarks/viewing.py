"""The viewer on a store of a million rollouts: its pages, its searches and its memory."""

import html
import os
import re
import subprocess
import sys
import time

import generate
import httpx
from bench import baseline, rlgroup
from measuring import ROOT, Measure, require_answer, show

# Words that no rollout has, that some have, and that every response ends on.
_SEARCHES = ["secretary", "lambda", "is it so", "so it is"]
_PAGES = ["/", "/rollouts", "/rollouts?sort=highest+advantage&page=1000"]
_PAGES += ["/rollouts?answer=wrong&high=0", "/rollouts?lead=flat-groups", "/behaviors", "/factors"]


def viewer(bench):
    logs = bench.logs(generate.many_texts)
    store = bench.folder(
        f"{logs.name}-store",
        lambda folder: rlgroup("audit", logs, "--out", folder, "--no-report", "--fail-on", "never"),
    )
    command = [sys.executable, "-P", "-m", "rlgroup_frames", "view", store, "--port", "0"]
    environment, start = os.environ | {"PYTHONPATH": str(ROOT)}, time.perf_counter()
    with (
        subprocess.Popen(
            [*command, "--no-browser"], stdout=subprocess.PIPE, env=environment
        ) as served,
        httpx.Client(trust_env=False, timeout=600) as client,
    ):
        try:
            client.base_url, query = served.stdout.readline().decode().strip().split("?")
            print(f"\nThe viewer, which starts in {time.perf_counter() - start:.1f} s")
            client.get(f"/viewer.js?{query}")
            _time_pages(client, served.pid, store)
        finally:
            served.terminate()


def _time_pages(client, pid, store):
    """Each page is asked for once, since the viewer would remember its answer."""

    def load(address):
        start = time.perf_counter()
        page = client.get(address).raise_for_status().text
        return Measure(time.perf_counter() - start, _read_peak(pid), page)

    def follow(measure, start):
        return load(html.unescape(re.search(f'href="({start}[^"]*)"', measure.output)[1]))

    pages = {address: load(address) for address in _PAGES}
    pages["a rollout"] = follow(pages["/rollouts"], "/rollout/")
    pages["a group"] = follow(pages["a rollout"], "/group/")
    pages["a prompt"] = follow(pages["a rollout"], "/prompt")
    for name, measure in pages.items():
        show(name[:29], [measure], against=[pages["/"]])
    for words in _SEARCHES:
        bare = baseline("duckdb_search", store / "rollouts.parquet", words)
        count, seconds = bare.answer
        found, scan = load(f"/rollouts?q={words}"), [bare._replace(seconds=seconds)]
        shown = int(re.search(r'id="count">([\d,]+)', found.output)[1].replace(",", ""))
        require_answer("the viewer", [found._replace(answer=(shown,))], (count,))
        print(f"\nA search for {words!r}, which {count:,} rollouts have")
        show("DuckDB's bare scan", scan, against=scan)
        show("the viewer", [found], against=scan)


def _read_peak(pid):
    """The most megabytes that a process has had resident so far, as Linux reports it."""
    with open(f"/proc/{pid}/status") as status:
        return int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) * 1024 / 1e6
