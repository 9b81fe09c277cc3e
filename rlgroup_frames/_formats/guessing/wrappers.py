"""Find the rollouts inside a document that wraps them, such as `{"step": 1, "samples": [...]}`."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from rlgroup_frames._formats.guessing.fields import (
    CONVERSATION,
    PARTS,
    find_turns_field,
    list_aliases,
    match_names,
)
from rlgroup_frames._formats.guessing.scoring import score_name
from rlgroup_frames._formats.messages import get_role
from rlgroup_frames._formats.places import find_step
from rlgroup_frames._formats.values import to_split
from rlgroup_frames._io.records import Record, Skip
from rlgroup_frames.schema._reward_names import is_reward_like

# Whether a record is a rollout, or a group of them.
Fits = Callable[[Record], bool]

_DEEPEST = 4
_SIBLINGS = "rollouts samples completions responses generations outputs episodes trajectories"
_SIBLINGS += " results attempts candidates trials"
# These repeat some of the rollouts that are listed beside them.
_PICKS = re.compile(r"(^|_)(best|worst|top|bottom|selected)(_|$)", re.I)


def unwrap(record: Record, fits: Fits, depth: int = 0) -> list[Any]:
    """The rollouts inside a record, each with the record's outer fields. Empty if it has none.

    Each item of a list without rollouts gives a `Skip`.
    """
    has_messages = any(type(v) is list and v and get_role(v[0]) for v in record.values())
    if not has_messages and (rows := _as_table(record)) and fits(rows[0]):
        return rows
    inner = {name: value for name, value in record.items() if _holds_records(value)}
    outer = {name: value for name, value in record.items() if name not in inner}
    # A wrapper's own reward is only a summary of its rows.
    outer = {name: value for name, value in outer.items() if not is_reward_like(name)}
    is_one_task = bool(match_names(outer, list_aliases("prompt", "task_id")))
    is_one_task |= bool(find_turns_field(record) and match_names(record, list_aliases("reward")))
    found = {
        name: list(_find_rows(value, outer, fits, depth))
        for name, value in inner.items()
        if not (is_one_task and PARTS.search(name))
    }
    found = {name: rows for name, rows in found.items() if rows}
    if not found:
        return []
    picks = [name for name in found if _PICKS.search(name) and _is_repeated(name, found)]
    result: list[Any] = []
    for name in picks:
        result += [Skip("copy of a rollout in another list")] * len(found.pop(name))
        del inner[name]
    for name, value in inner.items():
        if name in found:
            is_subset = len(found) > 1 and not (type(value) is dict and len(found[name]) == 1)
            label = _read_label(name, is_subset=is_subset)
            if len(found) > 2 and "logged_split" in label and not _names_task(found[name][0]):
                label = {"task_id": name}  # as in {"What is 2 + 2?": [...], ...}
            result += [label | row if isinstance(row, dict) else row for row in found[name]]
        elif isinstance(value, list):
            result += [Skip("item of a list without rollouts")] * len(value)
    return result


def lists_siblings(record: Record) -> bool:
    """Whether a record lists several rollouts that each have a reward."""
    own = match_names(record, [word for word in list_aliases("response") if word != "answer"])
    if match_names(record, list_aliases("reward")) and any(
        type(record[name]) is str for name in own
    ):
        return False  # it is a rollout itself, and lists its tests or its tries
    rewards = [record[name] for name in match_names(record, list_aliases("reward"))]
    if own and any(type(value) is list and _holds_records(value) for value in rewards):
        return True  # an object of rewards for each response
    lists = (record[name] for name in match_names(record, _SIBLINGS.split()))
    firsts = (value[0] for value in lists if isinstance(value, list) and _holds_records(value))
    # If the record has its own response, listed verdicts such as `passed` are test results.
    least = 3 if any(type(record[name]) is str for name in own) else 2
    return any(_is_listed_rollout(first, least) for first in firsts)


def _is_listed_rollout(item: Record, least: float) -> bool:
    is_answered = any(score_name("response", name) for name in item)
    return any(score_name("reward", name) > (least if is_answered else 3) for name in item)


def _is_repeated(name: str, found: dict[str, list[Any]]) -> bool:
    """Whether a longer list has all the rows of this one."""
    picks = found[name]
    longer = (
        [r for r in rows if type(r) is dict] for rows in found.values() if len(rows) > len(picks)
    )
    return any(
        all(type(pick) is dict and any(pick.items() <= r.items() for r in rows) for pick in picks)
        for rows in longer
    )


def _names_task(row: Any) -> bool:
    names = list_aliases("prompt", "task_id", "group_id") + CONVERSATION
    return not isinstance(row, dict) or bool(match_names(row, names))


def _find_rows(value: Any, outer: Record, fits: Fits, depth: int) -> Iterator[Any]:
    """The rows in a list or object. It yields nothing unless some item is or holds a rollout."""
    rows: list[Any] = []
    is_found = False
    items = value if isinstance(value, list) else [value]
    # A list beside the rows, such as `advantages`, has an item for each.
    beside = [name for name, other in outer.items() if _is_parallel_list(name, other, len(items))]
    for n, item in enumerate(items):
        if not isinstance(item, dict):
            rows.append(item)
            continue
        record = outer | {name: outer[name][n] for name in beside} | item
        is_row = (is_found or fits(record)) and not lists_siblings(item)
        if is_row and isinstance(value, dict) and not fits(item):
            return  # settings or totals, which only look like a rollout with the wrapper's fields
        deeper = [] if is_row or depth == _DEEPEST else unwrap(record, fits, depth + 1)
        is_found = is_found or is_row
        rows += deeper or [record]
        if deeper:
            yield from rows
            rows.clear()
    if is_found:
        yield from rows


def _is_parallel_list(name: str, value: Any, n_rows: int) -> bool:
    if type(value) is not list or len(value) != n_rows or get_role(value[0]):
        return False
    return not match_names([name], [*list_aliases("reference"), "answers", "choices", "options"])


def _holds_records(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict) and get_role(value[0]) is None
    if not isinstance(value, dict):
        return False
    if any(map(_holds_records, value.values())):
        return True
    has_reward = bool(match_names(value, list_aliases("reward")))
    return has_reward and any(isinstance(field, str | list) for field in value.values())


def _read_label(name: str, *, is_subset: bool) -> Record:
    """What the name of a list says about its rows."""
    if to_split(name):
        return {"split": name}
    if (step := find_step(name)) is not None:
        return {"step": step}
    return {"logged_split": name} if is_subset else {}


def _as_table(record: Record) -> list[Record]:
    """The rows of a table that pandas saved as `split`, or with a list or object per column."""
    values = list(record.values())
    if isinstance(names := record.get("columns"), list) and isinstance(record.get("data"), list):
        rows = [row for row in record["data"] if isinstance(row, list)]
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    if len(values) > 1 and all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
        return [dict(zip(record, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(v, dict) and v.keys() == values[0].keys() for v in values):
        if all(map(str.isdecimal, values[0])):
            return [{name: column[i] for name, column in record.items()} for i in values[0]]
        return values if len(values) > 1 and not any(map(lists_siblings, values)) else []
    return []


def get_first_row(record: Record) -> Record:
    """The first row of a record that is a whole table, or else the record."""
    return next(iter(_as_table(record)), record)
