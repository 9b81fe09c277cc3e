"""A progress bar on standard error, for long work on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LONG_BYTES = 50 << 20
_READING = "Reading"


@contextmanager
def show_progress(total: int, doing: str = _READING) -> Iterator[Callable[[int], None]]:
    """`total` counts bytes while reading, and rollouts otherwise."""
    if (doing == _READING and total < _LONG_BYTES) or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    columns: list[str | progress.ProgressColumn] = [
        doing,
        progress.BarColumn(),
        progress.DownloadColumn() if doing == _READING else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    ]
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.advance(task, done)
