"""Find a store's damaged files, and what was in them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

from msgspec.structs import replace

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import Log, Manifest
from rlgroup_frames._words import list_some, pluralize
from rlgroup_frames._workers import cores

# Each audit of a watch re-reads this many bytes of the files that an earlier audit verified.
_BYTES_PER_TURN = 128 << 20
# The files that were verified, least recently first.
_VERIFIED = ContextVar[dict[str, None] | None]("verified", default=None)


@contextmanager
def verify_in_turns(verified: dict[str, None]) -> Iterator[None]:
    """Spread verification over a watch's audits. Give each the same, initially empty, dict."""
    token = _VERIFIED.set(verified)
    try:
        yield
    finally:
        _VERIFIED.reset(token)


def _find_broken_files(store: Store, manifest: Manifest) -> set[str]:
    """The files that are missing, or do not match their recorded digests."""
    names, verified = manifest.files(), _VERIFIED.get()
    verified = {} if verified is None else verified
    size = 0
    for name in list(verified):
        if name not in names or size < _BYTES_PER_TURN:
            del verified[name]
            size += seal.size if (seal := manifest.seals.get(name)) else 0

    def is_broken(name: str) -> bool:
        return not store.is_intact(name, manifest.seals.get(name), trust_times=name in verified)

    with ThreadPoolExecutor(cores()) as pool:
        found = dict(zip(names, pool.map(is_broken, names), strict=True))
    broken = {name for name in names if found[name]}
    verified.update(dict.fromkeys(sorted(names - broken)))
    return broken


def find_damage(store: Store, manifest: Manifest) -> tuple[Manifest, list[Log]]:
    """The manifest without its damaged cache files, and the logs whose stored rows are damaged."""
    broken = _find_broken_files(store, manifest)
    if not broken:
        return manifest, []
    intact = replace(
        manifest,
        derived={key: t for key, t in manifest.derived.items() if broken.isdisjoint(t.files)},
        curves={path: c for path, c in manifest.curves.items() if c.file not in broken},
        marks={name: kept for name, kept in manifest.marks.items() if kept.file not in broken},
        results={view: file for view, file in manifest.results.items() if file not in broken},
    )
    return intact, [log for log in manifest.logs if broken & log.part_files()]


def make_loss_error(store: Store, logs: list[Log]) -> RlgroupError:
    rows = pluralize(sum(log.count_rows() for log in logs), "row")
    return RlgroupError(
        f"The store {store.path} is damaged: it has lost {rows} of "
        f"{list_some(log.path for log in logs)}. Audit those logs again to rebuild the rows. "
        "If the logs are gone, audit with --accept-loss to continue without the rows."
    )
