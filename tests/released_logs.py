"""The synthetic logs behind the stores in `data/release-*`, and a way to let each grow.

To write such stores for a new release, run this file with that release installed:
`python tests/released_logs.py WORKING_FOLDER tests/data/release-VERSION`.
"""

import gzip
import json
import shutil
import sys
import time
from pathlib import Path

from logs import RUNS, call, changed, reward, verl, write

import rlgroup_frames as rf


def trl(folder):
    """A real run's first steps, its summary, and its last batch logged a second time."""
    (folder / "completions").mkdir(parents=True)
    shutil.copy(RUNS / "trl-shaped/trainer_state.json", folder)
    for step in range(1, 7):
        _copy_step(folder, step)
    shutil.copy(_step_file(folder, 6), _step_file(folder, 7))


def grow_trl(folder):
    _copy_step(folder, 8)


def _step_file(folder, step):
    return folder / f"completions/completions_{step:05}.parquet"


def _copy_step(folder, step):
    shutil.copy(_step_file(RUNS / "trl-shaped", step), _step_file(folder, step))


def _agent_rollout(name, first_token, value):
    calls = [call([first_token, 2], rollout=name), call([first_token, 3, 9], rollout=name)]
    return [*calls, call([], rollout=name), reward(value, name)]


def agent_lightning(folder):
    rollouts = (_agent_rollout(f"r{n}", 10 + n // 2, float(n % 2)) for n in range(6))
    write(folder / "events.jsonl", [*(event for events in rollouts for event in events), "noise\n"])


def grow_agent_lightning(folder):
    write(folder / "events.jsonl", _agent_rollout("r6", 10, 1.0), "a")


def csv(folder):
    """Guessed and misleading fields, wrapped and compressed tables, and files that are no logs."""
    rows = [f"{run};maths;1;Q{n // 4};A{n};{n % 2},5\n" for run in "ab" for n in range(12)]
    write(folder / "table.csv", ["Results\n\nrun;task;iteration;question;output;score\n", *rows])
    write(folder / "notes.md", ["Notes\n"])
    write(folder / "broken.jsonl", ["version https://git-lfs.github.com/spec/v1\n"])
    wrapped = {"results": [{"prompt": "p", "reward": n % 2} for n in range(4)]}
    (folder / "val_step_3.json.gz").write_bytes(gzip.compress(json.dumps(wrapped).encode("utf-16")))
    chats = [{"content": ["question", f"answer {n}", ""], "rewards": [n % 2]} for n in range(4)]
    write(folder / "nemo/val_data_step1.jsonl", chats)


def grow_csv(folder):
    write(folder / "table.csv", ["a;maths;1;Q0;A12;1\n"], "a")


def no_text(folder):
    write(folder / "1.jsonl", changed(verl(1), range(4), score=0.0))
    write(folder / "2.jsonl", [*verl(2), '{"input": "cut'])


def grow_no_text(folder):
    write(folder / "1.jsonl", verl(1)[:1], "a")


# Each store's logs, how they grow, and its settings.
STORES = {
    "trl": (trl, grow_trl, {}),
    "agent-lightning": (agent_lightning, grow_agent_lightning, {}),
    "csv": (csv, grow_csv, {"thresholds": {"flat-groups": 0.5}, "fail_on": "warning"}),
    "no-text": (no_text, grow_no_text, {"no_text": True, "reward_range": (0, 2)}),
}

if __name__ == "__main__":
    working, target = map(Path, sys.argv[1:])
    for name, (make, _, settings) in STORES.items():
        make(working / name)
        time.sleep(2.5)  # so that the manifest trusts and records the files' times
        rf.audit(working / name, out=working / "stores" / name, report=False, **settings)
        shutil.make_archive(str(target / name), "zip", working / "stores" / name)
