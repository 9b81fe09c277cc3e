"""The Parquet files that an audit has left in a store, by view name."""

from pathlib import Path

from rlgroup_frames._store.folder import Store
from rlgroup_frames.schema import TABLES

# Present only while everything beside it is whole.
RESULT = "audit.json"


def evidence_view(check: str) -> str:
    return "evidence_" + check.replace("-", "_")


def published(store: Store) -> dict[str, list[Path]]:
    paths = {name: store.path / f"{name}.parquet" for name in TABLES}
    paths |= {
        evidence_view(path.stem): path for path in sorted(store.path.glob("evidence/*.parquet"))
    }
    return {
        name: sorted(path.glob("*.parquet")) if path.is_dir() else [path]
        for name, path in paths.items()
        if path.exists()
    }
