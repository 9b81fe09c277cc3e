"""What all hooks share: append a batch, pass on metrics and warnings, and never raise."""

import atexit
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rlgroup_frames.hooks._child import Child
from rlgroup_frames.hooks._figures import Figures, Row
from rlgroup_frames.hooks._folders import choose_launch
from rlgroup_frames.hooks._values import to_plain

OUT_VARIABLE = "RLGROUP_OUT"
PER_TOKEN = ("token_ids", "loss_mask", "sampler_logprobs", "trainer_logprobs")
_LOG = logging.getLogger("rlgroup_frames.hooks")
_Result = TypeVar("_Result")


class Recorder:
    """The log of one process. Only that of rank 0 starts child processes."""

    def __init__(
        self,
        out: str | os.PathLike[str],
        *,
        rank: int = 0,
        tokens: bool = True,
        behaviors: bool = True,
        watch: bool = False,
        every: float = 60,
    ) -> None:
        self.rank, self.is_stopped = rank, False
        # The number of batches so far. It keeps ids unique when one step has two batches.
        self.batches = 0
        self._tokens, self._every = tokens, every
        wanted = {"behaviors": behaviors, "watch": watch}
        self._tasks = [task for task in wanted if wanted[task] and rank == 0]
        self._children: list[Child] = []
        self._warnings: Figures = {"rlgroup/warnings": 0} if watch else {}
        self._folder: Path | None = None
        self._is_new, self._written = False, set[Path]()
        self.attempt(self._set_out, out)

    @classmethod
    def from_environment(cls) -> "Recorder":
        """A recorder set up by `RLGROUP_*` variables, for verl and slime."""

        def is_on(name: str, default: str) -> bool:
            return os.environ.get(f"RLGROUP_{name}", default).lower() not in ("", "0", "false")

        return cls(
            os.environ.get(OUT_VARIABLE, ""),
            tokens=is_on("TOKENS", "1"),
            behaviors=is_on("BEHAVIORS", "1"),
            watch=is_on("WATCH", "0"),
        )

    def _set_out(self, out: str | os.PathLike[str]) -> None:
        if not isinstance(out, str | os.PathLike) or not out or "://" in str(out):
            self.stop(f"`out` or {OUT_VARIABLE} must name a local folder")
        elif not isinstance(self._every, int | float) or not self._every > 0:
            self.stop("`every` must be a positive number of seconds")
        else:
            self._out = Path(out).expanduser().resolve()

    def attempt(self, work: Callable[..., _Result], *arguments: Any) -> _Result | None:
        """Call `work`. The first exception stops the hook, and never reaches the trainer."""
        if self.is_stopped:
            return None
        try:
            return work(*arguments)
        except OSError as error:
            self.stop(f"its folder cannot be written ({error})")
        except Exception as error:
            self.stop(f"it may not support this version of the trainer ({error!r})")
        return None

    def stop(self, reason: str) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            say(f"The hook has stopped, but training continues: {reason[:300]}.")

    def begin_launch(self, step: int, split: str) -> None:
        """Choose the folder. Every rank must do so before any rank appends."""
        self._folder, self._is_new = choose_launch(self._out, step, split)

    def append(self, step: int, split: str, rows: Sequence[Row]) -> None:
        if self._folder is None:
            self.begin_launch(step, split)
        assert self._folder
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{split}_rank{self.rank}.jsonl"
        # If another job has just taken this folder, the file exists and is not ours to write.
        with path.open("xb" if self._is_new and path not in self._written else "ab") as file:
            self._written.add(path)
            for row in rows:
                file.write(self._encode({"step": int(step), "split": split} | row))
        self.batches += 1
        while self._tasks:
            self._start(self._tasks.pop())

    def _encode(self, row: Row) -> bytes:
        line = {name: to_plain(value) for name, value in row.items() if name not in PER_TOKEN}
        # `extra` is JSON text, as in our tables, so that its fields are never mistaken for columns.
        line["extra"] = msgspec.json.encode(line["extra"]).decode()
        if self._tokens:
            line |= {name: row[name] for name in PER_TOKEN if row.get(name) is not None}
        return msgspec.json.encode(line) + b"\n"

    def _start(self, task: str) -> None:
        try:
            self._children.append(Child(task, self._out, self._every))
        except OSError as error:
            say(f"The process for `{task}` did not start, but logging continues: {error}.")
        atexit.unregister(self.close)
        atexit.register(self.close)

    def collect_news(self) -> Figures:
        """Log the child processes' warnings, and return their newest metrics."""
        figures: Figures = {}
        for child in list(self._children):
            has_ended = child.has_ended()
            for message in child.read_messages():
                figures |= message.get("figures", {})
                if "warning" in message:
                    self._warnings["rlgroup/warnings"] += 1
                    say(message["warning"])
            if has_ended:
                self._children.remove(child)
                child.end()
                say(f"The process for `{child.task}` has ended, but logging continues.")
        return figures | self._warnings

    def close(self) -> None:
        self.attempt(self.collect_news)
        while self._children:
            self._children.pop().end()


def number_turns(rows: Sequence[Row]) -> None:
    """Rows that share a rollout are its turns, in the order given."""
    sizes, seen = Counter(row["rollout_id"] for row in rows), Counter[str]()
    for row in rows:
        if sizes[name := row["rollout_id"]] > 1:
            row["turn"] = seen[name]
            seen[name] += 1


def say(text: str) -> None:
    _LOG.warning("rlgroup: %s", text)
