"""`results.jsonl` from the verifiers library, old (`id`) and new (`example_id`)."""

from collections.abc import Sequence
from pathlib import PurePath

from rlgroup_frames._formats.base import Format, Row
from rlgroup_frames._formats.components import pick_numbers, take_components
from rlgroup_frames._formats.messages import to_text
from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.values import (
    BadRecord,
    name_ending,
    to_count,
    to_id,
    to_integer,
    to_number,
    to_string,
)
from rlgroup_frames._io.records import Record
from rlgroup_frames.schema._quirks import Quirk


class Verifiers(Format):
    name = "verifiers"
    quirks = (Quirk.STEP_IN_ANY_NAME,)
    is_named_freely = True
    summary_file = "metadata.json"

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        chat = isinstance(record.get("completion"), list)
        old = record.keys() >= {"id", "task"} and (chat or bool(record.keys() & {"answer", "info"}))
        complete = record.keys() >= {"prompt", "completion", "reward"}
        return complete and (old or "example_id" in record) and "group_id" not in record

    def parse(self, record: Record) -> Sequence[Row]:
        if "prompt" not in record and "completion" not in record:
            raise BadRecord("not a verifiers row: it lacks prompt and completion")
        pop = record.pop
        # The old `id` is a row number divided by the group size, so it does not identify a task.
        example = to_id(pop("example_id", None))
        named = (at(record, "info", name) for name in ("task_index", "task_id"))
        source, truncated = to_id(pop("task", None)), pop("is_truncated", None)
        row = Row(
            step=to_integer(pop("step", None), "step"),
            logged_group_id=example or to_id(pop("id", None)),
            task_id=next(filter(None, map(to_id, named)), example),
            prompt=to_text(pop("prompt", None), "user"),
            response=to_text(pop("completion", None), "assistant"),
            reward=self.reward(pop("reward", None), "reward"),
            logged_advantage=to_number(pop("advantage", None), "advantage"),
            status=("error" if record["error"] else "ok") if "error" in record else None,
            finish_reason=name_ending(None if truncated is None else truncated is True),
            data_source=None if source == "default" else source,
            reference=to_string(pop("answer", None)),
            response_tokens=to_count(at(record, "token_usage", "output_tokens")) or None,
        )
        flags = {name: pop(name) for name, value in list(record.items()) if type(value) is bool}
        metrics = pick_numbers(pop("metrics", None))
        row.components = take_components(record, all_numbers=True) | metrics
        row.extra = record | flags
        return [row]
