"""Find a store's damaged files, and what was in them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

from msgspec.structs import replace

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import Log, Manifest
from rlgroup_frames._words import counted, listed
from rlgroup_frames._workers import cores

# One look of a watch reads this much again of the files that an earlier look has verified.
_BYTES_PER_TURN = 128 << 20
# Those files, the longest ago first.
_VERIFIED = ContextVar[dict[str, None] | None]("verified", default=None)


@contextmanager
def verifying_in_turns(verified: dict[str, None]) -> Iterator[None]:
    """For one look of many at a store. Give each look the same dictionary, empty at first."""
    token = _VERIFIED.set(verified)
    try:
        yield
    finally:
        _VERIFIED.reset(token)


def _broken(store: Store, manifest: Manifest) -> set[str]:
    """The files that no longer have their digests."""
    names, verified = manifest.files(), _VERIFIED.get()
    verified = {} if verified is None else verified
    size = 0
    for name in list(verified):
        if name not in names or size < _BYTES_PER_TURN:
            del verified[name]
            size += seal.size if (seal := manifest.seals.get(name)) else 0

    def is_broken(name: str) -> bool:
        return not store.is_whole(name, manifest.seals.get(name), trust_times=name in verified)

    with ThreadPoolExecutor(cores()) as pool:
        found = dict(zip(names, pool.map(is_broken, names), strict=True))
    broken = {name for name in names if found[name]}
    verified.update(dict.fromkeys(sorted(names - broken)))
    return broken


def inspected(store: Store, manifest: Manifest) -> tuple[Manifest, list[Log]]:
    """The manifest without damaged cached work, and the logs whose stored rows are damaged."""
    broken = _broken(store, manifest)
    if not broken:
        return manifest, []
    sound = replace(
        manifest,
        derived={key: t for key, t in manifest.derived.items() if broken.isdisjoint(t.files)},
        curves={path: c for path, c in manifest.curves.items() if c.file not in broken},
        marks={name: kept for name, kept in manifest.marks.items() if kept.file not in broken},
        results={view: file for view, file in manifest.results.items() if file not in broken},
    )
    return sound, [log for log in manifest.logs if broken & log.part_files()]


def loss(store: Store, logs: list[Log]) -> RlgroupError:
    rows = counted(sum(count.rows for log in logs for count in log.step_counts()), "row")
    return RlgroupError(
        f"The store {store.path} is damaged: it has lost {rows} of "
        f"{listed(log.path for log in logs)}. Audit those logs into it again to rebuild them. "
        "If they are gone, audit with --accept-loss to go on without them."
    )
