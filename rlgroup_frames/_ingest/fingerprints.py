"""Hashes of stored rows, to compare logs whatever their file names and compression."""

from functools import lru_cache
from typing import Any

import polars as pl

from rlgroup_frames._formats.nested import flatten, parse_object
from rlgroup_frames._io.records import Record
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import Log, PartRows, StepKey, part_file
from rlgroup_frames.schema._made_up_ids import ENDING

# The columns that identify a row. Its line, and values that come from its path, are left out.
_CONTENT = ["step", "task_id", "prompt_key", "response_key", "reward", "turn", "components"]
_CONTENT += ["logged_advantage", "masked"]
_EVENT_CONTENT = ["rollout_id", "attempt_id", "kind", "timestamp"]
STEP_KEY = ["run_id", "split", "step"]
# With this many rows and no two alike, equal rows do not come about by chance.
_LEAST_DISTINCT_ROWS = 8
# Whether a row's step is lower than that of the row before it.
STEP_FALLS = pl.col("step").diff().over("run_id", "split") < 0
_IDS = ["rollout_id", "logged_group_id"]


class Fingerprints:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._rows: dict[Log, pl.DataFrame] = {}
        self._steps: dict[Log, dict[StepKey, pl.DataFrame]] = {}
        self._distinct: dict[Log, bool] = {}
        # Neighbouring logs share a part.
        self._part = lru_cache(maxsize=4)(self._read_part)

    def rows(self, log: Log) -> pl.Series:
        """A hash of each row, in order. Hashes are comparable only within this process."""
        return self._load_log(log)["row"]

    def step(self, log: Log, key: StepKey) -> pl.DataFrame:
        """A step's rows in order, with hashes in the columns `row`, `prompt` and `response`."""
        if log not in self._steps:
            self._steps[log] = self._load_log(log).partition_by(STEP_KEY, as_dict=True)
        return self._steps[log].get(key, _EMPTY)

    def has_responses(self, log: Log) -> bool:
        return bool(self._load_log(log)["has_response"].any())

    def has_no_repeats(self, *logs: Log) -> bool:
        """Whether each log's rows all differ, so that a row shared by two logs must be a copy."""
        for log in (log for log in logs if log not in self._distinct):
            self._distinct[log] = self.has_responses(log) and self.rows(log).is_unique().all()
        enough = sum(len(self.rows(log)) for log in logs) >= _LEAST_DISTINCT_ROWS
        return enough and all(self._distinct[log] for log in logs)

    def has_falls(self, rows: PartRows) -> bool:
        """Whether the steps of these rows ever go back. This is rare, so it reads few columns."""
        offset, length, _ = rows.tables["rows"]
        stored = pl.scan_parquet(self._store.inner / part_file(rows.part, "rows"), glob=False)
        return bool(stored.slice(offset, length).select(STEP_FALLS.any()).collect().item())

    def read_rows(self, rows: PartRows, own_run: str) -> pl.DataFrame:
        """The hashes of the rows in `rows.steps`, each with its index in the part as `place`."""
        if not rows.steps:
            return _EMPTY
        (table,) = rows.tables.keys() - {"rejects"}
        offset, length, _ = rows.tables[table]
        frame = self._part(part_file(rows.part, table)).slice(offset, length)
        frame = frame.with_columns(frame["run_id"].replace(own_run, None))
        if length == sum(count.rows for count in rows.steps):
            return frame
        listed = pl.DataFrame(
            [count.key for count in rows.steps], _EMPTY[STEP_KEY].schema, orient="row"
        )
        return frame.join(listed, STEP_KEY, "semi", nulls_equal=True, maintain_order="left")

    def read_fields(self, rows: PartRows, place: int) -> Record:
        """The extra fields, data source and turn of the row at an index of a part."""
        extra, source, turn = self._read_row(rows, place, ["extra", "data_source", "turn"])
        return flatten(parse_object(extra or "{}") or {}) | {"data_source": source, "turn": turn}

    def read_line_number(self, rows: PartRows, place: int) -> int:
        return int(self._read_row(rows, place, ["source_line"])[0])

    def _read_row(self, rows: PartRows, place: int, names: list[str]) -> tuple[Any, ...]:
        stored = pl.scan_parquet(self._store.inner / part_file(rows.part, "rows"), glob=False)
        return stored.select(names).slice(place, 1).collect().row(0)

    def _load_log(self, log: Log) -> pl.DataFrame:
        if log not in self._rows:
            frames = (self.read_rows(rows, c.run_id) for c in log.chunks for rows in c.parts)
            self._rows[log] = pl.concat([_EMPTY, *frames])
        return self._rows[log]

    def _read_part(self, file: str) -> pl.DataFrame:
        stored = pl.scan_parquet(self._store.inner / file, glob=False)
        # An id that we generated from the file's name and line changes when the file is renamed.
        ids = [pl.when(~pl.col(name).str.contains(ENDING)).then(name) for name in _IDS]
        content = [*_CONTENT, *ids]
        prompt = pl.coalesce("task_id", "prompt_key", ids[1])
        if file.endswith(".events"):
            content, prompt = [*_CONTENT, *_EVENT_CONTENT], pl.col("rollout_id")
        return stored.select(
            *STEP_KEY,
            "response_chars",
            place=pl.int_range(pl.len()),
            row=pl.struct(content).hash(),
            prompt=prompt.hash(),
            response=pl.struct("prompt_key", "response_key").hash(),
            has_response=pl.col("response_key").is_not_null(),
            has_advantage=pl.col("logged_advantage") != 0,
        ).collect()


_EMPTY = pl.DataFrame(
    schema=dict.fromkeys(["run_id", "split"], pl.String)
    | dict.fromkeys(["step", "response_chars", "place"], pl.Int64)
    | dict.fromkeys(["row", "prompt", "response"], pl.UInt64)
    | dict.fromkeys(["has_response", "has_advantage"], pl.Boolean)
)
