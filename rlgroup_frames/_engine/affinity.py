"""Choose Polars' engine. An audit runs hundreds of queries, and streaming ones start slowly."""

import os
from contextlib import AbstractContextManager, nullcontext

import polars as pl

from rlgroup_frames._store.manifest import Manifest

SMALL_ROWS, _SMALL_CHARS = 10_000, 16_000_000


def choose_engine(manifest: Manifest) -> AbstractContextManager[object]:
    """A context that selects the in-memory engine for a small store, unless the user chose one."""
    counts = [count for log in manifest.logs for count in log.step_counts()]
    rows, chars = sum(count.rows for count in counts), sum(count.chars for count in counts)
    if rows > SMALL_ROWS or chars > _SMALL_CHARS or "POLARS_ENGINE_AFFINITY" in os.environ:
        return nullcontext()
    return pl.Config(engine_affinity="in-memory")
