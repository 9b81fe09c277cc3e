"""Any table with a row per rollout, under the usual names or those that the user maps."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from rlgroup_frames._readers.delimited import Cells, typed
from rlgroup_frames._readers.records import Unreadable
from rlgroup_frames._sources.base import Layout, Record, Row, Source
from rlgroup_frames._sources.fields import COLUMNS, VERDICTS, aliases, assign, candidates
from rlgroup_frames._sources.messages import opening, text
from rlgroup_frames._sources.values import BadRecord, json_object, take_components

_CONVERSATION = ["messages", "traj", "trajectory", "conversation", "conversations"]
_IDENTITY = ["prompt", "response", "group_id", "task_id", "prompt_key"]
_NO_ROLLOUT = "not a rollout: it has no reward, prompt, response, group or task"


class Ambiguous(Unreadable):
    """The user must choose, so the file may not be passed over."""


class Table(Source):
    name = "table"

    @classmethod
    def matches(cls, record: Record, path: Path) -> bool:
        return has_identity(record) and bool(candidates(record, [*aliases("reward"), *VERDICTS]))

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: Path) -> Layout:
        if "reward" in layout.fields:
            return layout
        names = list(dict.fromkeys(name for record in sample for name in record))
        free = [name for name in names if name not in layout.fields.values()]
        totals, verdicts = candidates(free, aliases("reward")), candidates(free, VERDICTS)
        options = totals + verdicts
        if candidates(free, ["reward"]) == totals[:1] != []:
            # Our own name wins over a verdict, an equal field, or in a table with our group id.
            values = {name: [str(record.get(name)) for record in sample] for name in totals}
            differing = [name for name in totals if values[name] != values[totals[0]]]
            options = totals[:1] + differing * ("group_id" not in names)
        if len(options) > 1:
            raise Ambiguous(
                f"both {options[0]!r} and {options[1]!r} could be the reward; choose with "
                f"--column reward={options[0]} or --column reward={options[1]}"
            )
        if not options:
            raise Unreadable("no reward field")
        return replace(layout, fields=layout.fields | {"reward": options[0]})

    @cached_property
    def _plans(self) -> dict[tuple[str, ...], tuple[dict[str, str], list[str], list[str]]]:
        return {}

    def parse(self, record: Record) -> Sequence[Row]:
        names = tuple(record)
        if names not in self._plans:
            if len(self._plans) > 1000:
                self._plans.clear()
            self._plans[names] = self._plan(names)
        fields, conversation, truncation = self._plans[names]
        row = Row()
        stored = [field for column, field in fields.items() if assign(row, column, record, field)]
        for field in stored:
            record.pop(field, None)
        if conversation and isinstance(messages := record[conversation[0]], list):
            cut = opening(record.pop(conversation[0]))
            row.prompt = row.prompt or text(messages[:cut], "user")
            row.response = row.response or text(messages[cut:] or None, "assistant")
        if row.reward is None and not any(
            [
                row.prompt,
                row.response,
                row.logged_group_id,
                row.task_id,
                row.prompt_key,
                row.rollout_id,
            ]
        ):
            raise BadRecord(_NO_ROLLOUT)
        if truncation and assign(flag := Row(), "masked", record, truncation[0]):
            row.finish_reason = None if flag.masked is None else "length" if flag.masked else "stop"
        extra = typed(record) if isinstance(record, Cells) else record
        if isinstance(ours := extra.get("extra"), str) and (inner := json_object(ours)):
            extra = {name: value for name, value in extra.items() if name != "extra"} | inner
        row.components = take_components(extra, all_numbers=False) | (row.components or {})
        row.extra = extra
        return [row]

    def _plan(self, names: tuple[str, ...]) -> tuple[dict[str, str], list[str], list[str]]:
        """The fields of one shape of record, so that a field may appear late in a file."""
        fields = {
            column: field if field in names else next(iter(candidates(names, [field])), field)
            for column, field in self.layout.fields.items()
        }
        conversation = candidates(names, _CONVERSATION)
        for column in COLUMNS:
            free = [name for name in names if name not in fields.values()]
            if column not in fields and (found := candidates(free, aliases(column))):
                fields[column] = found[0]
        if conversation and candidates([fields.get("response", "")], ["answer"]):
            del fields["response"]
        rewarded = fields["reward"] in names or fields["reward"].partition(".")[0] in names
        mapped = {field.partition(".")[0] for field in self.layout.fields.values()}
        if not (rewarded or has_identity(dict.fromkeys(names)) or mapped & set(names)):
            raise BadRecord(_NO_ROLLOUT)
        truncation = candidates(names, ["truncated", "is_truncated"])
        return fields, conversation, [] if "finish_reason" in fields else truncation


def has_identity(record: Record) -> bool:
    """Whether a record says what was asked or answered, unlike a row of metrics."""
    names = [name for column in _IDENTITY for name in aliases(column)]
    return bool(candidates(record, names + _CONVERSATION))
