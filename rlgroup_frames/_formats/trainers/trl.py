"""TRL's `completions/completions_{step}.parquet`, and the same table in Weights & Biases."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any, ClassVar

from msgspec.structs import replace

from rlgroup_frames._formats import trackers
from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.components import take_components
from rlgroup_frames._formats.messages import to_text
from rlgroup_frames._formats.nested import at, from_json
from rlgroup_frames._formats.trainers import batches
from rlgroup_frames._formats.values import BadRecord, as_json, to_integer, to_number
from rlgroup_frames._io import files
from rlgroup_frames._io.delimited import Cells, convert_cells
from rlgroup_frames._io.records import Record, Skip
from rlgroup_frames.schema._quirks import Quirk
from rlgroup_frames.schema._summary import Summary

LOGGED_AGAIN = Skip("rollout logged a second time")
_STEP_FILE = re.compile(r"completions_(\d+)\.")


class Trl(Format):
    """Any numeric column may be a reward component. Replay later determines which ones are."""

    name = "trl"
    estimator = "trl/grpo"
    folders = "completions"
    quirks = (
        Quirk.REPEATS_BATCHES,
        Quirk.LOGS_ADVANTAGES,
        Quirk.NO_TOTAL_REWARD,
        Quirk.GROUPS_BY_POSITION,
        Quirk.GROUPS_LIKE_US,
        Quirk.EVALUATION_OVERWRITES,
    )
    summary_file = "trainer_state.json"
    caveats: ClassVar = {
        "unknown prompts": "The log leaves out the images, so several problems have the same "
        "prompt text. Their groups are right, but they cannot be tracked across steps.",
        "spaced steps": "The log has one batch every {} steps, and lacks any that were generated "
        "in between. Train with logging_steps=1 to log them all.",
    }

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        # A reward function may be called `reward`, so the file's name decides that case.
        total = "reward" in record and not re.match(r"completions_\d+[._]", path.name)
        complete = record.keys() >= {"step", "prompt", "completion", "advantage"}
        return complete and not total and "group_id" not in record

    @classmethod
    def side_file(cls, path: PurePath) -> str | None:
        is_wandbs = path.name in ("wandb-summary.json", "wandb-metadata.json")
        return "W&B's description of the run" if is_wandbs else None

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        layout = replace(layout, split=layout.split or "train")
        return _lay_out_wandb_table(layout, path) if trackers.is_wandb_table(path) else layout

    @classmethod
    def with_summary(cls, layout: Layout, summary: Summary) -> Layout:
        if not (named := _STEP_FILE.match(PurePath(layout.name).name)):
            return layout
        evaluation = summary.evaluation_at(int(named[1]))
        return replace(layout, evaluations=[evaluation] if evaluation else [])

    @cached_property
    def _rows(self) -> list[Row]:
        return []

    def parse(self, record: Record) -> Sequence[Row] | Skip:
        self._rows.append(row := self.make_row(record))
        return LOGGED_AGAIN if len(self._rows) <= self.layout.repeated_rows else [row]

    def make_row(self, record: Record) -> Row:
        if "prompt" not in record or "completion" not in record:
            raise BadRecord("not a TRL row: it lacks prompt or completion")
        pop = record.pop
        prompt, completion = pop("prompt"), pop("completion")
        # From 1.21, the tables of Weights & Biases hold each conversation as JSON text.
        if messages := _parse_conversation(prompt):
            prompt, completion = messages, _parse_conversation(completion) or completion
        row = Row(
            step=to_integer(pop("step", None), "step"),
            prompt=to_text(_decode_contents(prompt), "user"),
            response=to_text(_decode_contents(completion), "assistant"),
            logged_advantage=to_number(pop("advantage", None), "advantage"),
        )
        row.extra = convert_cells(record) if isinstance(record, Cells) else record
        row.components = take_components(row.extra, all_numbers=True)
        return row

    def finish(self) -> None:
        rows = self._rows[self.layout.repeated_rows :]
        if not rows:
            return
        if self.layout.sampled:
            batches.move_advantages_to_extra(rows)
            for n, row in enumerate(rows):
                row.logged_group_id = str(n)
        else:
            is_table = trackers.is_wandb_table(PurePath(self.layout.name))
            self.complete(rows, is_evaluation=is_table and self.layout.split == "validation")

    def complete(self, batch: Sequence[Row], *, is_evaluation: bool) -> None:
        """Set the prompt keys and splits, which can be determined only from the whole batch."""
        batches.forget_shared_texts(batch)
        evaluation = next((e for e in self.layout.evaluations if e.step == batch[0].step), None)
        if is_evaluation:
            batches.mark_evaluation(batch, len(batch))
        elif evaluation:
            batches.mark_evaluation(batch, batches.count_held_out_rows(batch, evaluation))


def _parse_conversation(value: Any) -> list[Any] | None:
    messages = from_json(value) if type(value) is str and value.startswith("[{") else None
    return messages if type(messages) is list and all(at(m, "role") for m in messages) else None


def _decode_contents(messages: Any) -> Any:
    """Decode message contents. If text and lists of parts are mixed, TRL saves each as JSON."""
    if type(messages) is not list:
        return messages
    try:
        contents = [json.loads(at(message, "content")) for message in messages]
    except (TypeError, ValueError):
        return messages
    if not all(isinstance(content, str) or _is_parts(content) for content in contents):
        return messages
    if not any(map(_is_parts, contents)):
        return messages
    return [m | {"content": content} for m, content in zip(messages, contents, strict=True)]


def _is_parts(content: Any) -> bool:
    kinds = ("text", "image", "image_url", "video", "audio")
    return type(content) is list and bool(content) and all(at(p, "type") in kinds for p in content)


def _lay_out_wandb_table(layout: Layout, path: PurePath) -> Layout:
    """Set a W&B table's split. A second batch under one step is an evaluation."""
    step, rows = _read_table(path)
    for earlier_step, earlier in map(_read_table, trackers.list_earlier_tables(path)):
        if earlier == rows:
            step = earlier_step  # the same batch again, which must be read the same way
            continue
        if step is not None and earlier_step == step:
            repeated = batches.count_repeated_rows(earlier, rows)
            return replace(layout, split="validation", repeated_rows=repeated)
        break
    if str(step) == "0":
        return replace(layout, split="validation")  # training is first logged at step 1
    # `log_unique_prompts` keeps one row of each group.
    prompts = {prompt for prompt, _ in rows}
    return replace(layout, sampled=len(prompts) == len(rows) > 0)


def _read_table(path: PurePath) -> tuple[Any, list[tuple[str, str]]]:
    """A W&B table's step, and each row's prompt and completion. An unreadable one has none."""
    try:
        with files.open_file(files.to_location(path)) as file:
            table = json.load(file)
        rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
        said = [(as_json(row["prompt"]), as_json(row["completion"])) for row in rows]
        return rows[0].get("step"), said
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None, []
