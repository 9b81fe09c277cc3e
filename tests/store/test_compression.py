"""Rollouts are stored uncompressed, unless the user asks."""

from pathlib import Path

import polars as pl
import pytest
from logs import write
from pyarrow import parquet

import rlgroup_frames as rf
from rlgroup_frames._io.files import hash_range
from rlgroup_frames._store import writing


def write_step(step):
    rows = [
        {"step": step, "prompt": f"p{n // 4}", "response": f"{step} {n} " * 50, "reward": n % 2}
        for n in range(16)
    ]
    write(Path(f"logs/{step}.jsonl"), rows)


def codecs():
    parts = Path("store/_store/parts").glob("*.rows")
    return sorted(parquet.read_metadata(part).row_group(0).column(8).compression for part in parts)


def test_the_setting_is_remembered_and_applies_to_new_rows():
    for step, compress in enumerate([None, True, None], 1):
        write_step(step)
        rf.audit("logs", out="store", report=False, compress=compress, select=["flat-groups"])
    assert codecs() == ["UNCOMPRESSED", "ZSTD", "ZSTD"]
    assert pl.read_parquet("store/rollouts.parquet")["response"].n_unique() == 48


@pytest.mark.parametrize("least", [0, 1 << 30])
@pytest.mark.parametrize("compress", [False, True])
def test_the_digest_is_that_of_the_file(least, compress, monkeypatch):
    monkeypatch.setattr(writing, "_WORTH_PYARROW_BYTES", least)
    monkeypatch.setattr(writing, "_ROW_GROUP_BYTES", 1000)
    frame, path = pl.DataFrame({"step": range(40), "response": "é" * 50}), Path("part")
    content = writing.write_rows(frame, path, compress=compress)
    assert content == hash_range("part", 0, path.stat().st_size)
    assert pl.read_parquet(path).equals(frame)
    assert (parquet.read_metadata(path).num_row_groups > 1) == (least == 0)
