"""ms-swift's `completions.jsonl`, and the same table in Weights & Biases."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any

from msgspec.structs import replace

from rlgroup_frames._formats.base import Layout, Row
from rlgroup_frames._formats.guessing.fields import assign, list_aliases, match_names
from rlgroup_frames._formats.guessing.references import as_reference
from rlgroup_frames._formats.inline import mark_prompt_messages
from rlgroup_frames._formats.trainers import batches
from rlgroup_frames._formats.trainers.trl import LOGGED_AGAIN, Trl
from rlgroup_frames._formats.values import BadRecord, as_json, to_count
from rlgroup_frames._io.json_lines import Cursor
from rlgroup_frames._io.records import MAX_RECORD_BYTES, Record, Skip
from rlgroup_frames.schema._summary import Summary

# A batch's step, and a text that identifies each of its rows.
Written = tuple[Any, list[str]]


class MsSwift(Trl):
    """TRL's table under other names. A line holds the columns of a batch, or under Ray one row."""

    name = "ms-swift"

    def __init__(self, layout: Layout, cursor: Cursor, before: Callable[[int], bytes]) -> None:
        # A line holds many rows, so `make_row` maps the fields that the user named.
        super().__init__(replace(layout, fields={}), cursor, before)
        self._mapped = layout.fields

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        step = _get_step(record)
        if step is None or not record.keys() >= {"prompt", "completion"} or "group_id" in record:
            return False
        if "advantages" not in record:
            return record.keys() == {"gen_step", "prompt", "completion", "reward"}
        # A reward function may be called `reward`, so the file's name decides that case.
        total = match_names(record, list_aliases("reward")) and not path.name.startswith(
            "completions"
        )
        return not total and isinstance(step, list) == isinstance(record["advantages"], list)

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        if "advantages" not in sample[0]:
            layout = replace(layout, fields={"reward": "reward"} | layout.fields)
        return super().lay_out(layout, sample, path)

    @classmethod
    def with_summary(cls, layout: Layout, summary: Summary) -> Layout:
        # An evaluation at a logging step has its own line, so `parse` recognizes it without help.
        alone = [evaluation for evaluation in summary.evaluations if not evaluation.follows_log]
        return replace(layout, evaluations=alone)

    def parse(self, record: Record) -> Sequence[Row] | Skip:
        if not isinstance(_get_step(record), list):
            return super().parse(record)
        (step_before, before), (step, said) = self._previous, _identify_batch(record)
        self._previous = step, said
        repeated = batches.count_repeated_rows(before, said)
        # A new training batch replaces the whole buffer, so it shares rows only by chance.
        follows_training = step == step_before and "step" in record
        if repeated == len(said):
            return LOGGED_AGAIN if said else Skip("empty batch")
        records = _split_rows(record)[repeated if follows_training else 0 :]
        rows = list(map(self.make_row, records))
        self.complete(rows, is_evaluation=follows_training)
        return rows

    def make_row(self, record: Record) -> Row:
        if "prompt" not in record or "completion" not in record:
            raise BadRecord("not an ms-swift row: it lacks prompt or completion")
        logged, pop = dict(record), record.pop
        record["step"] = pop("gen_step", record.get("step"))
        record["advantage"] = pop("advantages", None)
        if self._mapped.get("reward") == "reward":
            pop("reward", None)
        reference, turns, entropy = (pop(n, None) for n in ("solution", "num_turns", "entropy"))
        row = super().make_row(record)
        if type(row.prompt) is str:
            row.prompt = mark_prompt_messages(row.prompt)
        row.reference, row.n_turns = as_reference(reference), to_count(turns)
        if entropy is not None:
            row.extra["entropy"] = entropy
        for column, field in self._mapped.items():
            assign(row, column, logged, field)
        return row

    @cached_property
    def _previous(self) -> Written:
        """The previous batch. At the start of a chunk, it is read from the line before."""
        size = 1 << 16
        text = self.before(size)
        while len(text) == size < MAX_RECORD_BYTES and b"\n" not in text.rstrip():
            size *= 4
            text = self.before(size)
        try:
            record = json.loads(text.rstrip().rpartition(b"\n")[2])
            return _identify_batch(record) if isinstance(record, dict) else (None, [])
        except (ValueError, BadRecord, RecursionError):
            return None, []


def _get_step(record: Record) -> Any:
    return record.get("step", record.get("gen_step"))


def _split_rows(columns: Record) -> list[Record]:
    """The rows of a line. `solution` and `num_turns` are short if some batches lack them."""
    steps = _get_step(columns)
    length = len(steps) if isinstance(steps, list) else None
    whole = {k: v for k, v in columns.items() if isinstance(v, list) and len(v) == length}
    if uneven := sorted(columns.keys() - whole.keys() - {"solution", "num_turns"}):
        raise BadRecord(f"{uneven[0]} does not have one value for each row of the batch")
    return [dict(zip(whole, row, strict=True)) for row in zip(*whole.values(), strict=True)]


def _identify_batch(columns: Record) -> Written:
    rows = _split_rows(columns)
    said = [as_json([row.get(n) for n in ("prompt", "completion", "advantages")]) for row in rows]
    return _get_step(rows[0]) if rows else None, said
