"""Ask for the field that a table seems to lack, and offer the likeliest ones."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rlgroup_frames._errors import Unanswered
from rlgroup_frames._formats.guessing.guesses import Question, how_to_add, with_examples
from rlgroup_frames._formats.guessing.scoring import ENOUGH, as_numbers, may_measure, score_name
from rlgroup_frames._formats.messages import role_of
from rlgroup_frames._formats.nested import flattened
from rlgroup_frames._formats.values import field_name
from rlgroup_frames._io.records import Record
from rlgroup_frames._settings import Settings
from rlgroup_frames._words import clipped, column_flags, listed
from rlgroup_frames.schema._reward_names import reward_like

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
        named = max(score_name("reward", path), reward_like(path))
        is_measure = bool(named) or may_measure(path)
        return is_measure, lists[path] == beside, len(set(seen)) > 1, named, is_small

    def is_named_reward(path: str) -> bool:
        is_by_turn = "." in path and type(values[path][0]) is list
        return score_name("reward", path.removeprefix(lists[path])) > 3 and not is_by_turn

    numbers = [path for path, seen in values.items() if as_numbers(seen)]
    numbers.sort(key=rank_as_reward, reverse=True)
    fields = f"its fields are {listed(map(field_name, values), 16)}"
    if not numbers:
        return Question(f"no reward field, and no number that could be one: {fields}")
    best, flags = numbers[0], column_flags({"reward": numbers[0]})
    if rewards := [p for p in numbers if is_named_reward(p)]:
        best, flags = rewards[0], column_flags({"reward": rewards[0]})
        longest = sorted(texts, key=texts.__getitem__, reverse=True)
        offer = (
            str(field_name(p)) + ("" if no_text else f" (e.g. {clipped(values[p][0], 40)!r})")
            for p in longest
        )
        hint = f"Name one with --column prompt=FIELD or response=FIELD, out of {listed(offer)}. "
        return Question(
            f"no prompt, response, group or task field: it has only the reward "
            f"{with_examples([best], values)}. {hint * bool(texts)}"
            f"To read only the reward, give {flags}",
            flags,
        )
    offer_numbers = f"no reward field; it could be {with_examples(numbers, values)}"
    parts = [path for path in values if path in numbers and reward_like(path) and "." not in path]
    if len(parts) > 1 and any(score_name("reward", path) >= ENOUGH for path in parts):
        return Question(
            f"{offer_numbers}. If {listed(parts)} are its components, add them up with the "
            f"trainer's weights, as in {how_to_add(parts)}. If one is the total, name it, as with "
            f"{flags}",
            how_to_add(parts),
        )
    return Question(f"{offer_numbers}. Name it, as with {flags}", flags)


def _list_leaves(
    record: Record, within: str = "", depth: int = 0
) -> Iterator[tuple[str, str, Any]]:
    """Each value of a record, with the path of the list that it is in, and its own name."""
    for name, value in flattened(record, 3).items():
        items = value[:_MOST_ITEMS] if type(value) is list and depth < _DEEPEST else []
        if items and all(type(item) is dict and role_of(item) is None for item in items):
            for item in items:
                yield from _list_leaves(item, f"{within}{name}.", depth + 1)
        else:
            yield within, name, value


def offer_command(
    question: str, paths: Iterable[str | os.PathLike[str]], settings: Settings, flags: str
) -> Unanswered:
    """An error that ends with a command to try: the user's paths and columns, plus `flags`."""
    given = [shlex.join(os.fspath(path) for path in paths), column_flags(settings.columns)]
    return Unanswered(question, " ".join(filter(None, given)), flags)
