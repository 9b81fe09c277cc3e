"""The format `table`: any log whose fields have usual names, or are mapped by the user."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import PurePath
from typing import Any, NamedTuple

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.components import pick_numbers, take_components
from rlgroup_frames._formats.guessing.fields import (
    COLUMNS,
    CONVERSATION,
    UnclearNumber,
    as_messages,
    assign,
    find_turns_field,
    list_aliases,
    lists_turns,
    match_names,
    normalize_name,
    strip_thousands,
)
from rlgroup_frames._formats.guessing.guesses import choose_fields, count_examples
from rlgroup_frames._formats.guessing.references import is_doubtful, list_reference_fields
from rlgroup_frames._formats.guessing.scoring import ENOUGH, LAST_RESORT, is_text, score_name
from rlgroup_frames._formats.guessing.spreading import holds_several, spread
from rlgroup_frames._formats.guessing.summary_lines import is_marked, is_summary_line
from rlgroup_frames._formats.guessing.typed_columns import map_columns
from rlgroup_frames._formats.messages import POLICY, count_prompt_messages, get_role, to_text
from rlgroup_frames._formats.nested import flatten, lookup, parse_object
from rlgroup_frames._formats.places import find_step
from rlgroup_frames._formats.values import BadRecord, name_ending
from rlgroup_frames._io.delimited import Cells, convert_cells
from rlgroup_frames._io.records import Record, Skip
from rlgroup_frames.schema._made_up_ids import make_id
from rlgroup_frames.schema._quirks import Quirk
from rlgroup_frames.schema._reward_names import is_reward_like

_ITEM_IDS = ["item_id", "item_idx", "data_id", "doc_id", "problem_idx", "prompt_idx", "request_idx"]
_ROW_IDS = ["id", "uid", "idx", "index", "sample_id", "sample_idx"]
_TRUNCATION = ["truncated", "is_truncated"]
_IDENTITY = list_aliases("prompt", "response", "group_id", "task_id", "prompt_key")
_USUAL_NAMES = [*list_aliases(*COLUMNS), *_ITEM_IDS, *_TRUNCATION, *CONVERSATION]
_NO_ROLLOUT = "not a rollout: it has no reward, prompt, response, group or task"


class _Plan(NamedTuple):
    """How to read records with one set of field names. A file may have several such sets."""

    fields: dict[str, str]
    conversation: str | None
    truncation: list[str]
    is_rewarded: bool
    is_identified: bool
    # Whether it lacks the reward or the response that the file's rollouts have.
    is_odd: bool


class Table(Format):
    name = "table"
    quirks = (Quirk.HOME_MADE,)
    is_named_freely = True

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        flat = flatten(record, 3)
        rewards = {name: n for name in flat if (n := score_name("reward", name)) >= ENOUGH}
        holders = {name.rpartition(".")[0] for name, n in rewards.items() if n > 3}
        if not rewards or (len(holders - {""}) > 1 and not has_identity(record)):
            return False  # each of several objects may be a rollout
        texts = [name for name, value in flat.items() if is_text(value)]
        responses = [flat[name] for name in texts if score_name("response", name) >= 2]
        if max(rewards.values()) == LAST_RESORT:
            return str in map(type, responses)
        if responses or match_names(record, CONVERSATION):
            return True
        if find_turns_field(record) and match_names(record, list_aliases("reward")):
            return True
        # Without a response, a name such as `test_score` more likely belongs to a summary.
        plain = [name for name, n in rewards.items() if n > 2.25 or (n > ENOUGH and "." in name)]
        if has_identity(record) or any(score_name("prompt", name) >= 2 for name in texts):
            is_single = (type(flat[name]) is not list or "." not in name for name in plain)
            return any(is_single) or any(score_name("response", name) for name in texts)
        is_group = any(type(flat[name]) is list for name in plain)
        return is_group and not all(map(is_doubtful, list_reference_fields(record)))

    @classmethod
    def needs_sample(cls, record: Record) -> bool:
        return True

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        names = list(dict.fromkeys(name for record in sample for name in record))
        has_step = (
            layout.step is not None or find_step(f"{path.parent.name}/{path.stem}") is not None
        )
        chosen, plain = choose_fields(sample, layout.fields, path_has_step=has_step)
        # Usual names are looked up in each record, so that they may change within a file.
        fields = {c: f for c, f in chosen.items() if c == "reward"} | layout.fields
        usual = _map_fields(names, fields, plain)
        fields |= {c: f for c, f in chosen.items() if usual.get(c) != f}
        found = _map_fields(names, fields, plain)
        chats = [
            record.get(name) for name in match_names(names, CONVERSATION)[:1] for record in sample
        ]
        guessed = {
            c: f
            for c, f in found.items()
            if normalize_name(c) != normalize_name(f) and c not in layout.fields
        }
        return replace(
            layout,
            fields=fields,
            plain=plain,
            guessed=guessed,
            examples=count_examples(chats),
            answered=bool(chats or found.get("response")),
        )

    @cached_property
    def _get_plan(self) -> Callable[[tuple[str, ...]], _Plan]:
        return lru_cache(maxsize=1 << 14)(partial(_make_plan, self.layout))

    @cached_property
    def _matters(self) -> Callable[[str], bool]:
        """Whether a field can change a plan. Other fields are left out of the cache's key."""
        given = self.layout.fields.values()
        known = set(
            map(normalize_name, [*_USUAL_NAMES, *given, *(f.partition(".")[0] for f in given)])
        )
        return lru_cache(maxsize=1 << 14)(lambda name: normalize_name(name) in known)

    def parse(self, record: Record) -> Sequence[Row] | Skip:
        plan = self._get_plan(tuple(filter(self._matters, record)))
        if not plan.is_identified:
            may_be_rollout = plan.is_rewarded and not self.layout.answered
            may_be_rollout |= plan.is_rewarded and bool(match_names(record, _ROW_IDS))
            if is_summary_line(record, may_be_rollout=may_be_rollout):
                return Skip("summary line")
            if not plan.is_rewarded:
                raise BadRecord(_NO_ROLLOUT)
        elif plan.is_odd and is_marked(record):
            return Skip("summary line")
        if type(lookup(record, plan.fields["reward"])) is not list:
            try:
                return [self._make_row(record, plan)]
            except UnclearNumber as error:
                raise RlgroupError(
                    f"{self.layout.name}, line {self.cursor.line}: {error}."
                ) from None
        return self._make_rows(record, plan)

    def _make_rows(self, record: Record, plan: _Plan, place: str = "") -> list[Row]:
        """The rows of a record, which may hold a whole group or a batch of groups."""
        if not holds_several(record, plan.fields, has_conversation=bool(plan.conversation)):
            return [self._make_row(record, plan)]
        records, is_group = spread(record, plan.fields)
        rows = [row for n, one in enumerate(records) for row in self._make_rows(one, plan, f".{n}")]
        for row in rows if is_group else ():
            made_up = make_id(self.layout.name, self.cursor.line) + place
            row.logged_group_id = row.logged_group_id or made_up
        return rows

    def parse_columns(self, table: pl.DataFrame) -> pl.DataFrame | None:
        fields, conversation, truncation, *_ = self._get_plan(tuple(table.columns))
        if conversation or truncation:
            return None
        rows = map_columns(table, fields, no_text=self.layout.no_text)
        if rows is None:
            return None
        if table.schema.get(fields.get("reference", ""), pl.String) != pl.String:
            rows = rows.with_columns(
                reference_is_json=pl.when(pl.col("reference").is_not_null()).then(True)
            )
        if not self.layout.reference:
            return rows
        references = table.get_column(self.layout.reference, default=None)
        if references is None or references.dtype != pl.String:
            return None
        return rows.with_columns(reference=references)

    def _make_row(self, record: Record, plan: _Plan) -> Row:
        row, fields, truncation = Row(), plan.fields, plan.truncation
        stored = [field for column, field in fields.items() if assign(row, column, record, field)]
        for field in stored:
            if not lists_turns(record.get(field)):  # turns stay in `extra`, for their other fields
                record.pop(field, None)
            if "." in field and field in (fields.get("prompt"), fields.get("response")):
                record.update(_omit_nested(record, field))
            elif "." in field and field == fields.get("components"):
                for name in pick_numbers(lookup(record, field)):
                    record.update(_omit_nested(record, f"{field}.{name}"))
        if plan.conversation and isinstance(messages := record[plan.conversation], list):
            if not lists_turns(messages):
                del record[plan.conversation]
            messages = as_messages(messages)
            cut = self._count_prompt_messages(messages, row)
            row.prompt = row.prompt or to_text(messages[:cut], "user")
            row.response = row.response or to_text(messages[cut:] or None, "assistant")
        named = row.logged_group_id or row.task_id or row.prompt_key or row.rollout_id
        if row.reward is None and not (row.prompt or row.response or named):
            raise BadRecord(_NO_ROLLOUT)
        if truncation and assign(flag := Row(), "masked", record, truncation[0]):
            row.finish_reason = name_ending(flag.masked)
        if isinstance(record, Cells):
            for name in filter(is_reward_like, record):
                record[name] = strip_thousands(record, name, record[name], is_whole=False)
        extra = convert_cells(record) if isinstance(record, Cells) else record
        inner = parse_object(ours) if isinstance(ours := extra.get("extra"), str) else None
        if inner is not None:
            del extra["extra"]
        # `inner` is our own `extra` column, as JSON. It is searched for components only if no other
        # field lists them.
        if inner and "components" not in fields:
            extra, inner = extra | inner, None
        row.components = take_components(extra, all_numbers=False) | (row.components or {})
        extra = extra | inner if inner else extra
        if "." in fields["reward"]:
            holder, _, total = fields["reward"].rpartition(".")
            beside = pick_numbers(lookup(extra, holder)).items()
            parts = {
                k: v
                for k, v in beside
                if k != total and (is_reward_like(k) or is_reward_like(holder))
            }
            row.components = parts | row.components
        row.extra = extra
        return row

    def _count_prompt_messages(self, messages: list[Any], row: Row) -> int:
        """How many of a conversation's messages are its prompt."""
        if not self.layout.examples and not row.response:
            return count_prompt_messages(messages)
        answers = [n for n, message in enumerate(messages) if get_role(message) == POLICY]
        if row.response and len(messages) - 1 not in answers:
            return len(messages)
        return next(iter(answers[self.layout.examples :]), len(messages))


def _make_plan(layout: Layout, names: tuple[str, ...]) -> _Plan:
    fields = _map_fields(names, layout.fields, layout.plain)
    given = {f.partition(".")[0] for c, f in layout.fields.items() if c != "reward"}
    truncation = match_names(names, _TRUNCATION)
    is_rewarded = fields["reward"] in names or fields["reward"].partition(".")[0] in names
    conversation = next(iter(match_names(names, CONVERSATION)), None)
    is_answered = conversation or fields.get("response", "").partition(".")[0] in names
    return _Plan(
        fields,
        conversation,
        [] if "finish_reason" in fields else truncation,
        is_rewarded=is_rewarded,
        is_odd=not is_rewarded or (layout.answered and not is_answered),
        is_identified=has_identity(dict.fromkeys(names)) or bool(given & set(names)),
    )


def _omit_nested(record: Record, field: str) -> Record:
    """A copy without a nested field. The record stays unchanged, since other rows may share it."""
    head, dot, rest = field.partition(".")
    if dot and type(record.get(head)) is dict:
        return record | {head: _omit_nested(record[head], rest)}
    return {name: value for name, value in record.items() if name != field}


def _map_fields(names: Sequence[str], given: dict[str, str], plain: list[str]) -> dict[str, str]:
    """The field of each column: the given one, or else the best of its usual names."""
    fields = {
        column: field if field in names else next(iter(match_names(names, [field])), field)
        for column, field in given.items()
    }
    for column in COLUMNS:
        free = [name for name in names if name not in fields.values() and name not in plain]
        if column not in fields and (found := match_names(free, list_aliases(column))):
            fields[column] = found[0]
    answer = "response" not in given and match_names([fields.get("response", "")], ["answer"])
    if answer and match_names(names, CONVERSATION):
        del fields["response"]
    return fields


def has_identity(record: Record) -> bool:
    """Whether a record says what was asked or answered, unlike a row of metrics."""
    return bool(match_names(record, _IDENTITY + _ITEM_IDS + CONVERSATION))
