"""Keep a grader running in its own process, and start it again when it hangs or dies."""

import json
import tempfile
from collections import deque
from concurrent.futures import Future
from contextlib import ExitStack
from typing import IO, Any

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._rescoring import graders
from rlgroup_frames._rescoring.graders import Grade
from rlgroup_frames._rescoring.inputs import Rollout
from rlgroup_frames._rescoring.signatures import Function
from rlgroup_frames._workers import process_pool


class Supervisor:
    def __init__(self, grader: str | Function, timeout: float) -> None:
        self._grader, self._timeout = grader, timeout
        self._cleanup = ExitStack()
        self._pool: Any = None
        self._takes_groups = False
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._stop()

    def start(self) -> None:
        from loky import BrokenProcessPool

        if self._closed:
            raise InterruptedError
        if self._pool is None:
            self._pool = self._cleanup.enter_context(process_pool(1))
            try:
                problem = self._pool.submit(graders.load, self._grader).result()
            except BrokenProcessPool:
                problem = "loading it ends the process"
            except Exception as error:
                problem = f"it cannot be sent to another process ({error})"
            if problem:
                name = getattr(self._grader, "__name__", self._grader)
                raise RlgroupError(f"The grader {name} cannot be used: {problem}.")
            self._takes_groups = self._pool.submit(graders.takes_groups).result()

    def grade(self, groups: list[list[Rollout]]) -> list[Grade]:
        """Get a grade for each rollout, in order."""
        self.start()
        rollouts = [rollout for group in groups for rollout in group]
        places, calls = iter(range(len(rollouts))), deque[list[int]]()
        for group in groups:
            members = [next(places) for _ in group]
            calls.extend([members] if self._takes_groups else ([n] for n in members))
        results: dict[int, Grade] = {}
        while calls:
            for grades in self._run([[rollouts[n] for n in call] for call in calls]):
                call = calls.popleft()
                if len(call) > 1 and all(grade.error for grade in grades):
                    calls.extend([n] for n in call)  # retry singly, so only the bad rollout fails
                else:
                    results |= zip(call, grades, strict=True)
        return [results[n] for n in range(len(rollouts))]

    def _run(self, calls: list[list[Rollout]]) -> list[list[Grade]]:
        """The grades of these calls, up to and including the first that hangs or crashes."""
        self.start()
        with tempfile.NamedTemporaryFile() as journal:
            failure = self._wait(self._pool.submit(graders.grade, calls, journal.name), journal)
            if failure:
                self._stop()
            journal.seek(0)
            lines = (json.loads(line) for line in journal if line.endswith(b"\n"))
            done = [[Grade(*fields) for fields in line] for line in lines]
        if failure and len(done) < len(calls):
            done.append([Grade(None, error=failure)] * len(calls[len(done)]))
        return done

    def _wait(self, future: Future[None], journal: IO[bytes]) -> str | None:
        """Wait while the journal keeps growing. Returns the cause if the grader stops early."""
        from loky import BrokenProcessPool

        size, silent, interval = 0, 0.0, min(self._timeout / 4, 1.0)
        while silent < self._timeout:
            try:
                future.result(interval)
                return None
            except TimeoutError:
                now = journal.seek(0, 2)
                size, silent = now, 0.0 if now > size else silent + interval
            except BrokenProcessPool:
                return "the grader's process died"
        return f"no answer within {self._timeout:g} s"

    def _stop(self) -> None:
        self._pool = None
        self._cleanup.close()
