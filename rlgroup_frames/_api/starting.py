"""Start worker processes while the library is still loading. Import nothing heavy here."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from rlgroup_frames import _workers


def start_workers_early(
    paths: Sequence[str], out: Path | None, workers: int | None, ray: str | None
) -> AbstractContextManager[None]:
    """Start the workers only if the audit will parse all its logs, and on this machine."""
    has_store = out is not None and os.path.exists(out / "manifest.json")
    return nullcontext() if ray or has_store else _workers.start_workers_early(paths, workers)
