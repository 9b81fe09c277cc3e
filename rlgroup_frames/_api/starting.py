"""What a command can do before the library has loaded. Nothing heavy is imported here."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from rlgroup_frames._workers import helpers_started_early


def head_start(
    paths: Sequence[str], out: Path | None, workers: int | None, ray: str | None
) -> AbstractContextManager[None]:
    """Start the helpers of an audit that will parse all its logs on this machine."""
    has_store = out is not None and os.path.exists(out / "manifest.json")
    return nullcontext() if ray or has_store else helpers_started_early(paths, workers)
