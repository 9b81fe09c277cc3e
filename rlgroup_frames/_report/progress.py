"""A progress bar on standard error, for long reads on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LONG_BYTES = 50 << 20


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    if total < _LONG_BYTES or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    columns: list[str | progress.ProgressColumn] = [
        "Reading",
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
    ]
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.advance(task, done)
