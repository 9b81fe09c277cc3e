"""A child process for the work that needs Polars. The trainer never waits for it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any


class Child:
    """Runs a task of `_api/beside.py`. It ends when its input closes, as when the job is killed."""

    def __init__(self, task: str, out: Path, every: float) -> None:
        self.task, self._unfinished = task, b""
        module = "rlgroup_frames._api.beside"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, task, str(out), str(every)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "POLARS_MAX_THREADS": "1"},
            # Ctrl-C is for the trainer.
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._output.fileno(), False)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def read_messages(self) -> list[dict[str, Any]]:
        """The messages that the child has written since the last call."""
        *lines, self._unfinished = (self._unfinished + (self._output.read() or b"")).split(b"\n")
        return [json.loads(line) for line in lines]

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._input.close()
        self._output.close()
