"""Run independent work in threads. This helps where Polars and NumPy release the GIL."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import polars as pl

Item = TypeVar("Item")
Result = TypeVar("Result")
# Each thread holds its own arrays, and more of them would only wait for the GIL.
_MOST_THREADS = 4


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The results in the items' order. It uses no more threads than Polars does."""
    n_threads = min(len(items), pl.thread_pool_size(), _MOST_THREADS)
    if n_threads < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(function, items))


@contextmanager
def run_in_background(
    function: Callable[[Item], Result], item: Item
) -> Iterator[Callable[[], Result]]:
    """Call a function while the block runs. Call the yielded function to get its result."""
    if pl.thread_pool_size() < 2:
        yield partial(function, item)
        return
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(function, item).result
