"""Separate training from evaluation in the batches that TRL and ms-swift log.

Both keep their latest rollouts in a buffer that holds one batch, and write all of it at every
logging call. An evaluation appends its rollouts to the same buffer, unmarked, and so drops as many
training rollouts from the front.
"""

import math
import re
from collections.abc import Hashable, Sequence
from itertools import groupby

from rlgroup_frames._formats.base import UNKNOWN_PROMPT, Row
from rlgroup_frames.schema._summary import Evaluation

# An image's placeholder in a prompt, as we or a chat template write it.
_IMAGE = re.compile(r"\[(image|video)\w* [0-9a-f]{12}\]|<(image|video)>|<\|(image|video|vision)")
# A group's advantages sum to zero, up to this much rounding.
_ROUNDING = 1e-3


def count_repeated_rows(before: Sequence[Hashable], now: Sequence[Hashable]) -> int:
    """How many rows at the front of the buffer were at its end when it was last written.

    >>> [count_repeated_rows("abcd", now) for now in ("cdxy", "abcd", "xy")]
    [2, 4, 0]
    """
    starts = (n for n, row in enumerate(before) if now and row == now[0])
    return next((len(before) - n for n in starts if before[n:] == now[: len(before) - n]), 0)


def count_held_out_rows(rows: Sequence[Row], evaluation: Evaluation) -> int:
    """How many rows at the end of a batch belong to an evaluation. If unsure, the larger count."""
    prompts, most = set[str | None](), 0
    for row in reversed(rows):
        prompts.add(row.prompt)
        if len(prompts) > evaluation.prompts:
            break
        most += 1
    if not _shares_texts(rows[len(rows) - most :]):
        return most
    # Problems share a text here, so find the size that reproduces the trainer's reported means.
    sizes = range(evaluation.prompts, most + 1, evaluation.prompts)
    return next((n for n in sizes if _has_means(rows[-n:], evaluation.means)), most)


def mark_evaluation(rows: Sequence[Row], held_out: int) -> None:
    """Mark the last `held_out` rows as validation, and give all rows a group id.

    Grouping by position would fail: the first group may be incomplete, and evaluation groups may
    have another size.
    """
    cut, is_shared = len(rows) - held_out, _shares_texts(rows)
    for split, part in (("train", rows[:cut]), ("validation", rows[cut:])):
        if not part:
            continue
        size = (
            (is_shared and _find_zero_sum_size(part))
            or math.gcd(*_measure_runs(part)[1:])
            or len(part)
        )
        lost = -len(part) % size
        for n, row in enumerate(part, lost):
            row.split, row.logged_group_id = split, str(n // size)
        first = part[: size - lost]
        if lost or (len(first) == len(part) and not _sums_to_zero(first)):
            move_advantages_to_extra(first)


def move_advantages_to_extra(rows: Sequence[Row]) -> None:
    """Without all siblings an advantage cannot be replayed, so it moves to `extra`."""
    for row in rows:
        row.extra = (row.extra or {}) | {"advantage": row.logged_advantage}
        row.logged_advantage = None


def forget_shared_texts(rows: Sequence[Row]) -> None:
    """Drop the prompt keys if problems differ only by their images, which are not logged."""
    if _has_images(rows) and _shares_texts(rows):
        for row in rows:
            row.prompt_key = UNKNOWN_PROMPT


def _has_images(rows: Sequence[Row]) -> bool:
    return any(map(_IMAGE.search, {row.prompt or "" for row in rows}))


def _shares_texts(rows: Sequence[Row]) -> bool:
    """Whether consecutive groups seem to have the same prompt text."""
    runs = _measure_runs(rows)
    if not _has_images(rows):
        return len(runs) == 1
    size = _find_zero_sum_size(rows)
    return len(runs) == 1 or max(runs) > (size or min(runs[1:]))


def _measure_runs(rows: Sequence[Row]) -> list[int]:
    """The length of each run of rows with the same prompt."""
    return [len(list(run)) for _, run in groupby(row.prompt for row in rows)]


def _find_zero_sum_size(rows: Sequence[Row]) -> int | None:
    """The smallest block size, counted from the end, at which advantages sum to zero."""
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
