"""Background tasks of a trainer hook: `python -m` this module, with TASK, FOLDER and SECONDS.

A task prints a line of JSON for the hook whenever it has news. It exits when its stdin closes.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rlgroup_frames._api.run import read
from rlgroup_frames._api.watch import watch
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._measures.named.base import NAMED
from rlgroup_frames._words import make_printable
from rlgroup_frames.hooks._folders import find_last_launch
from rlgroup_frames.hooks._recorder import PER_TOKEN

# To count behaviors, read at most this much from the ends of all ranks' logs together.
_MOST_BYTES = 32 << 20


def follow_behaviors(out: Path, every: float) -> Iterator[dict[str, Any]]:
    counted = None
    while True:
        rows = read_newest_step(out)
        if rows and rows != counted:
            counted = rows
            yield {"figures": count_behaviors(rows)}
        time.sleep(every)


def read_newest_step(out: Path) -> list[dict[str, Any]]:
    """Read the newest training step's rows. Of a very large step, only the last rows are read."""
    launch, rows = find_last_launch(out), []
    paths = sorted(launch.glob("train_rank*.jsonl")) if launch else []
    for path in paths:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _MOST_BYTES // len(paths)))
            lines = file.read().splitlines()
        newest = None
        for line in reversed(lines):
            with suppress(ValueError):  # the first and last lines may be incomplete
                row = json.loads(line)
                if newest not in (None, row["step"]):
                    break
                newest = row["step"]
                rows.append({name: row[name] for name in row if name not in PER_TOKEN})
    step = max((row["step"] for row in rows), default=None)
    return [row for row in reversed(rows) if row["step"] == step]


def count_behaviors(rows: list[dict[str, Any]]) -> dict[str, float]:
    """The share of one step's rollouts that show each named behavior."""
    with TemporaryDirectory() as folder:
        log = Path(folder, "rollouts.jsonl")
        log.write_text("".join(json.dumps(row) + "\n" for row in rows))
        run = read(log, workers=1)
        shown = dict(run.sql("select name, count(*) from marks where value > 0 group by 1").rows())
    total = len({row["rollout_id"] for row in rows})
    shares = {name.replace(" ", "_"): shown.get(name, 0) / total for name in NAMED}
    return {f"rlgroup/behaviors/{k}": v for k, v in (shares | {"step": rows[0]["step"]}).items()}


def follow_warnings(out: Path, every: float) -> Iterator[dict[str, Any]]:
    for alert in watch(out, out=f"{out}-audit", every=every, workers=1):
        yield {
            "warning": make_printable("{severity}, {check}, {run_id}: {message}".format(**alert))
        }


def _exit_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main(task: str, out: str, every: str) -> None:
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    follow = {"behaviors": follow_behaviors, "watch": follow_warnings}[task]
    try:
        for message in follow(Path(out), float(every)):
            print(json.dumps(message), flush=True)
    except (RlgroupError, OSError) as error:
        sys.exit(f"rlgroup: {make_printable(str(error))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
