"""Ask for the field that a table seems to lack, and offer the likeliest ones."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rlgroup_frames._errors import Unanswered
from rlgroup_frames._formats.guessing.guesses import Question, list_with_examples, suggest_sum
from rlgroup_frames._formats.guessing.scoring import ENOUGH, as_numbers, may_measure, score_name
from rlgroup_frames._formats.messages import get_role
from rlgroup_frames._formats.nested import flatten
from rlgroup_frames._formats.values import mask_field_name
from rlgroup_frames._io.records import Record
from rlgroup_frames._settings import Settings
from rlgroup_frames._words import format_column_flags, list_some, shorten
from rlgroup_frames.schema._reward_names import is_reward_like

_MOST_ITEMS, _DEEPEST = 20, 4


def ask_for_fields(records: Sequence[Record], *, no_text: bool) -> Question:
    """An error that says why no rollout was recognized, and which flags would fix that."""
    values, lists = defaultdict[str, list[Any]](list), dict[str, str]()
    for within, name, value in (leaf for record in records for leaf in _list_leaves(record)):
        values[within + name].append(value)
        lists[within + name] = within
    texts = {p: len(v[0]) for p, v in values.items() if type(v[0]) is str and not as_numbers(v[0])}
    responses = [path for path in texts if score_name("response", path.rpartition(".")[2])]
    beside = lists[max(responses, key=texts.__getitem__)] if responses else ""

    def rank_as_reward(path: str) -> tuple[float, ...]:
        seen = as_numbers(values[path])
        is_small = max(map(abs, seen)) <= 1
        named = max(score_name("reward", path), is_reward_like(path))
        is_measure = bool(named) or may_measure(path)
        return is_measure, lists[path] == beside, len(set(seen)) > 1, named, is_small

    def is_named_reward(path: str) -> bool:
        is_by_turn = "." in path and type(values[path][0]) is list
        return score_name("reward", path.removeprefix(lists[path])) > 3 and not is_by_turn

    numbers = [path for path, seen in values.items() if as_numbers(seen)]
    numbers.sort(key=rank_as_reward, reverse=True)
    fields = f"its fields are {list_some(map(mask_field_name, values), 16)}"
    if not numbers:
        return Question(f"no reward field, and no number that could be one: {fields}")
    best, flags = numbers[0], format_column_flags({"reward": numbers[0]})
    if rewards := [p for p in numbers if is_named_reward(p)]:
        best, flags = rewards[0], format_column_flags({"reward": rewards[0]})
        longest = sorted(texts, key=texts.__getitem__, reverse=True)
        offer = (
            str(mask_field_name(p)) + ("" if no_text else f" (e.g. {shorten(values[p][0], 40)!r})")
            for p in longest
        )
        hint = f"Name one with --column prompt=FIELD or response=FIELD, out of {list_some(offer)}. "
        return Question(
            f"no prompt, response, group or task field: it has only the reward "
            f"{list_with_examples([best], values)}. {hint * bool(texts)}"
            f"To read only the reward, give {flags}",
            flags,
        )
    offer_numbers = f"no reward field; it could be {list_with_examples(numbers, values)}"
    parts = [
        path for path in values if path in numbers and is_reward_like(path) and "." not in path
    ]
    if len(parts) > 1 and any(score_name("reward", path) >= ENOUGH for path in parts):
        return Question(
            f"{offer_numbers}. If {list_some(parts)} are its components, add them up with the "
            f"trainer's weights, as in {suggest_sum(parts)}. If one is the total, name it, as with "
            f"{flags}",
            suggest_sum(parts),
        )
    return Question(f"{offer_numbers}. Name it, as with {flags}", flags)


def _list_leaves(
    record: Record, within: str = "", depth: int = 0
) -> Iterator[tuple[str, str, Any]]:
    """Each value of a record, with the path of the list that it is in, and its own name."""
    for name, value in flatten(record, 3).items():
        items = value[:_MOST_ITEMS] if type(value) is list and depth < _DEEPEST else []
        if items and all(type(item) is dict and get_role(item) is None for item in items):
            for item in items:
                yield from _list_leaves(item, f"{within}{name}.", depth + 1)
        else:
            yield within, name, value


def offer_command(
    question: str, paths: Iterable[str | os.PathLike[str]], settings: Settings, flags: str
) -> Unanswered:
    """An error that ends with a command to try: the user's paths and columns, plus `flags`."""
    given = [shlex.join(os.fspath(path) for path in paths), format_column_flags(settings.columns)]
    return Unanswered(question, " ".join(filter(None, given)), flags)
