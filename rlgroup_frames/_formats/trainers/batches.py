"""The batches that TRL and ms-swift log.

Both keep their latest rollouts in a buffer of one batch's length, and write all of it at every
logging call. An evaluation adds its rollouts to the same buffer, unmarked, and pushes as many
training rollouts out at the front.
"""

import math
import re
from collections.abc import Hashable, Sequence
from itertools import groupby

from rlgroup_frames._formats.base import UNKNOWN_PROMPT, Row
from rlgroup_frames.schema._summary import Evaluation

# A picture's place in a prompt: as `messages.text` shows it, or as a chat template does.
_PICTURE = re.compile(r"\[(image|video)\w* [0-9a-f]{12}\]|<(image|video)>|<\|(image|video|vision)")
# A group's advantages sum to zero, up to this much rounding.
_ROUNDING = 1e-3


def repeated_rows(before: Sequence[Hashable], now: Sequence[Hashable]) -> int:
    """How many rows at the front of the buffer were at its end when it was last written.

    >>> repeated_rows("abcd", "cdxy"), repeated_rows("abcd", "abcd"), repeated_rows("ab", "xy")
    (2, 4, 0)
    """
    starts = (n for n, row in enumerate(before) if now and row == now[0])
    return next((len(before) - n for n in starts if before[n:] == now[: len(before) - n]), 0)


def held_out_rows(rows: Sequence[Row], evaluation: Evaluation) -> int:
    """How many rows at the end of a batch are this evaluation's. In doubt, it errs upwards."""
    prompts, most = set[str | None](), 0
    for row in reversed(rows):
        prompts.add(row.prompt)
        if len(prompts) > evaluation.prompts:
            break
        most += 1
    if not _shares_texts(rows[len(rows) - most :]):
        return most
    # The texts do not count the problems, so the means that the trainer reported must.
    sizes = range(evaluation.prompts, most + 1, evaluation.prompts)
    return next((n for n in sizes if _has_means(rows[-n:], evaluation.means)), most)


def set_apart(rows: Sequence[Row], held_out: int) -> None:
    """Mark the last rows of a batch as validation, and name the groups on both sides.

    Positions no longer give them: the front may be cut off, and an evaluation has its own size.
    """
    cut, is_shared = len(rows) - held_out, _shares_texts(rows)
    for split, part in (("train", rows[:cut]), ("validation", rows[cut:])):
        if not part:
            continue
        size = (is_shared and _zero_sum_size(part)) or math.gcd(*_runs(part)[1:]) or len(part)
        lost = -len(part) % size
        for n, row in enumerate(part, lost):
            row.split, row.logged_group_id = split, str(n // size)
        first = part[: size - lost]
        if lost or (len(first) == len(part) and not _sums_to_zero(first)):
            set_advantages_aside(first)


def set_advantages_aside(rows: Sequence[Row]) -> None:
    """Without all siblings an advantage cannot be replayed, so it moves to `extra`."""
    for row in rows:
        row.extra = (row.extra or {}) | {"advantage": row.logged_advantage}
        row.logged_advantage = None


def forget_shared_texts(rows: Sequence[Row]) -> None:
    """Pictures are not logged. Where one text then stands for several problems, it names none."""
    if _has_pictures(rows) and _shares_texts(rows):
        for row in rows:
            row.prompt_key = UNKNOWN_PROMPT


def _has_pictures(rows: Sequence[Row]) -> bool:
    return any(map(_PICTURE.search, {row.prompt or "" for row in rows}))


def _shares_texts(rows: Sequence[Row]) -> bool:
    """Whether neighbouring groups seem to have one text."""
    runs = _runs(rows)
    if not _has_pictures(rows):
        return len(runs) == 1
    size = _zero_sum_size(rows)
    return len(runs) == 1 or max(runs) > (size or min(runs[1:]))


def _runs(rows: Sequence[Row]) -> list[int]:
    """The length of each stretch of one prompt."""
    return [len(list(run)) for _, run in groupby(row.prompt for row in rows)]


def _zero_sum_size(rows: Sequence[Row]) -> int | None:
    """The least size of blocks, counted from the end, whose advantages cancel."""
    if not any(row.logged_advantage for row in rows):
        return None
    for size in range(2, len(rows) + 1):
        blocks = [rows[end - size : end] for end in range(len(rows), size - 1, -size)]
        if all(map(_sums_to_zero, blocks)):
            return size
    return None


def _sums_to_zero(rows: Sequence[Row]) -> bool:
    return abs(sum(row.logged_advantage or 0 for row in rows)) < _ROUNDING * len(rows)


def _has_means(rows: Sequence[Row], means: dict[str, float]) -> bool:
    for name, mean in means.items():
        logged = ((row.components or {}).get(name) for row in rows)
        values = [value for value in logged if value is not None and value == value]
        if not values or not math.isclose(sum(values) / len(values), mean, abs_tol=1e-4):
            return False
    return bool(means)
