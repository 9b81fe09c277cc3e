"""Run one function over many inputs: here, in local processes, or on a Ray cluster."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import chain, islice
from typing import Any, TypeVar

from rlgroup_frames._errors import RlgroupError

Input = TypeVar("Input")
Output = TypeVar("Output")
# Parsing makes many objects and no cycles, so our worker processes rarely collect garbage.
_GC_THRESHOLD = 100_000
_CLUSTER_WIDTH = 64
# Each process has one core to itself.
_ONE_THREAD = dict.fromkeys(["POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS"], "1")
# Worker processes that were started before their work was known: their pool, and its cleanup.
_early: list[tuple[Any, ExitStack]] = []
# Start workers early only if the logs have this many bytes for each process.
_BYTES_PER_EARLY_WORKER = 64 << 20


@dataclass(frozen=True)
class Workers:
    """Where work runs: in up to `count` processes, this one included, or on the `ray` cluster."""

    count: int | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.count is not None and (type(self.count) is not int or self.count < 1):
            raise RlgroupError(f"workers must be a positive integer, not {self.count!r}.")

    @property
    def width(self) -> int:
        """About how many inputs are worked on at once."""
        return self.count or (_CLUSTER_WIDTH if self.ray else cores())

    def map(
        self, function: Callable[[Input], Output], inputs: Iterable[Input], useful: int
    ) -> Iterator[Output]:
        """Results in any order. `useful` is how many local processes the work could keep busy."""
        if self.ray:
            return _map_on_ray(function, iter(inputs), self.ray)
        helpers = min(self.width, useful) - 1
        return (
            _map_locally(function, iter(inputs), helpers) if helpers > 0 else map(function, inputs)
        )


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def process_pool(size: int) -> Iterator[Any]:
    """A loky pool, since that never reruns the caller's script, and can send lambdas."""
    from loky import ProcessPoolExecutor
    from loky.backend import resource_tracker

    # loky's tracker tidies up after a killed parent. It takes its warning filters from here.
    sys.warnoptions.append("ignore:resource_tracker")
    resource_tracker.ensure_running()
    sys.warnoptions.pop()
    pool = ProcessPoolExecutor(
        size, initializer=_set_up_worker, initargs=[os.getpid()], env=_ONE_THREAD
    )
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


@contextmanager
def start_workers_early(paths: Iterable[str], count: int | None) -> Iterator[None]:
    """Start worker processes now, so that they import the parsers while this one lists the logs.

    The next local `Workers.map` uses them.
    """
    width = count or cores()
    size = _estimate_size(paths, enough=width * _BYTES_PER_EARLY_WORKER)
    helpers = width - 1
    with ExitStack() as stack:
        if helpers and size >= width * _BYTES_PER_EARLY_WORKER:
            pool = stack.enter_context(process_pool(helpers))
            for _ in range(helpers):
                pool.submit(_load_parsers)
            _early.append((pool, stack))
            stack.callback(_early.clear)
        yield


def _estimate_size(paths: Iterable[str], enough: int) -> int:
    """The bytes of the first files in and below some local paths."""
    size = 0
    for path in paths:
        below = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
        for file in islice(chain([path], below), 1000):
            with suppress(OSError, ValueError):
                size += os.path.getsize(file) if os.path.isfile(file) else 0
            if size >= enough:
                return size
    return size


def _load_parsers() -> None:
    import_module("rlgroup_frames._ingest")
    import_module("pyarrow.parquet")


def _set_up_worker(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    os.setsid()  # Ctrl-C reaches the parent alone, which then ends its workers
    os.dup2(2, 1)  # what a worker prints must not mix with the results
    gc.set_threshold(_GC_THRESHOLD)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _map_locally(
    function: Callable[[Input], Output], inputs: Iterator[Input], helpers: int
) -> Iterator[Output]:
    """Map here and in `helpers` more processes. Each gets a spare input, so it never idles."""
    from loky import BrokenProcessPool

    pending: set[Future[Output]] = set()
    try:
        with ExitStack() as stack:
            if _early:
                pool, ending = _early.pop()
                stack.enter_context(ending.pop_all())
            else:
                pool = stack.enter_context(process_pool(helpers))
            for own in inputs:
                for item in islice(inputs, 2 * helpers - len(pending)):
                    pending.add(pool.submit(function, item))
                yield function(own)
                done, pending = wait(pending, timeout=0)
                yield from (future.result() for future in done)
            while pending:
                done, pending = wait(pending, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
    except BrokenProcessPool:
        raise RlgroupError(
            "A worker process died, perhaps for lack of memory. Try fewer --workers."
        ) from None


def _call(function: Callable[[Input], Output], item: Input) -> Output:
    """Ray can make a task only of a plain function, and not of a `partial`."""
    return function(item)


def _map_on_ray(
    function: Callable[[Input], Output], inputs: Iterator[Input], address: str
) -> Iterator[Output]:
    if address == "local":
        raise RlgroupError("--ray takes the address of a running cluster; it never starts one.")
    try:
        import ray
    except ImportError:
        raise RlgroupError("--ray needs the extra: pip install 'rlgroup-frames[ray]'") from None
    if not ray.is_initialized():
        try:
            ray.init(address=address, log_to_driver=False, logging_level="ERROR")
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise RlgroupError(f"No Ray cluster answers at {address}: {error}") from None
    remote = ray.remote(max_retries=3, scheduling_strategy="SPREAD")(_call)
    window = 4 * int(ray.cluster_resources().get("CPU", 1))
    pending = [remote.remote(function, item) for item in islice(inputs, window)]
    try:
        while pending:
            done, pending = ray.wait(pending)
            pending += [remote.remote(function, item) for item in islice(inputs, 1)]
            yield ray.get(done[0])
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        raise RlgroupError(
            f"A Ray task failed: {cause}. Every node needs this package, and the logs and the "
            "store at the same paths."
        ) from None
    finally:
        for reference in pending:
            ray.cancel(reference, force=True)
