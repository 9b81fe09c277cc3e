"""Decide what it means where the steps of a log's training rows go back.

A restarted trainer writes whole steps again, one after another. Asynchronous workers and sorted
files give pieces of steps, and ranks or sources give the same steps for other data.
"""

import re
from collections.abc import Callable, Iterator
from statistics import median
from typing import Literal, NamedTuple

import polars as pl

from rlgroup_frames._io.records import Record

# Steps of one run may well differ in size by this factor.
SIZE_SLACK = 1.5
# A launch is this many times as long as all the false starts before it.
_MUCH_LONGER = 10
# Fields that name a part of a run, or of which `pooling.py` asks whether they do.
_NAMES_A_PART = re.compile(
    r"rank|shard|worker|actor|gpu|device|node|replica|source|dataset|domain|env|turn|epoch|round"
    r"|iter|model|policy|experiment|exp_name|checkpoint|ckpt|method|variant",
    re.IGNORECASE,
)

# The logged fields of the rows at some places.
Fields = Callable[[list[int]], list[Record]]


class Block(NamedTuple):
    """Neighbouring rows of one step."""

    step: int
    first: int
    last: int
    rows: int
    prompts: frozenset[int]


class Fall(NamedTuple):
    # The last block before the steps go back, and the first after it.
    before: Block
    after: Block
    verdict: Literal["restart", "likely restart", "unknown", "same launch"]
    # A field that differs between the two sides.
    field: str | None = None


def find_falls(rows: pl.DataFrame, fields: Fields) -> list[Fall]:
    """Those that are not within one launch. `rows` have a `place`, a `step` and a `prompt`."""
    passes = _passes(rows)
    falls = list(_judge_all(passes, fields))
    if any(fall.verdict == "same launch" for fall in falls):
        if _follows_false_starts(passes, fields):
            return [Fall(passes[-2][-1], passes[-1][0], "likely restart")]
        # The steps go back anyway in this log, so only a proof counts.
        return [fall for fall in falls if fall.verdict == "restart"]
    return falls


def _follows_false_starts(passes: list[list[Block]], fields: Fields) -> bool:
    """Whether a few first steps are followed by a long launch that begins afresh and only rises."""
    *earlier, last = passes
    tries = [block for blocks in earlier for block in blocks]
    if len(last) < _MUCH_LONGER * len(tries) or last[0].step > min(block.step for block in tries):
        return False
    is_whole = SIZE_SLACK * last[0].rows >= median(block.rows for block in last)
    apart = _fields_apart(list(zip(earlier[0], last, strict=False)), fields)
    return is_whole and not any(map(_NAMES_A_PART.search, apart))


def _passes(rows: pl.DataFrame) -> list[list[Block]]:
    """The stretches in which the steps rise."""
    blocks = rows.group_by(block=pl.col("step").rle_id(), maintain_order=True).agg(
        pl.first("step"),
        first=pl.min("place"),
        last=pl.max("place"),
        rows=pl.len(),
        prompts=pl.col("prompt").unique(),
    )
    passes: list[list[Block]] = []
    for _, step, first, last, size, prompts in blocks.iter_rows():
        if not passes or step < passes[-1][-1].step:
            passes.append([])
        passes[-1].append(Block(step, first, last, size, frozenset(prompts)))
    return passes


def _judge_all(passes: list[list[Block]], fields: Fields) -> Iterator[Fall]:
    held = list(passes[0])
    for n, again in enumerate(passes[1:], 2):
        old = []
        while held and held[-1].step >= again[0].step:
            old.append(held.pop())
        old.reverse()
        # Workers that take turns go on from the step after their last.
        takes_turns = n < len(passes) and passes[n][0].step == old[-1].step + 1
        yield _judge(held, old, again, fields, takes_turns=takes_turns)
        held += again


def _judge(
    kept: list[Block], old: list[Block], new: list[Block], fields: Fields, *, takes_turns: bool
) -> Fall:
    """`new` would take the place of `old`, and go on from `kept`."""
    fall, pairs = Fall(old[-1], new[0], "same launch"), list(zip(old, new, strict=False))
    usual = median(block.rows for block in [*kept[-5:], *old[:-1]] or old)
    is_whole = SIZE_SLACK * min(old[0].rows, new[0].rows) >= usual
    # A launch may be in its first step, and ask the prompts of a step that was already full.
    has_begun = len(new) == 1 and old[0].rows >= usual and new[0].prompts <= old[0].prompts
    if (
        any(a.step != b.step for a, b in pairs)
        or not (is_whole or has_begun)
        or all(block.rows == len(block.prompts) for block in new)
    ):
        return fall
    apart = _fields_apart(pairs, fields)
    if any(map(_NAMES_A_PART.search, apart)):
        return fall
    fall = fall._replace(field=next(iter(apart), None))
    asked_again = sum(len(a.prompts & b.prompts) for a, b in pairs)
    same_prompts = 2 * asked_again > sum(min(len(a.prompts), len(b.prompts)) for a, b in pairs)
    # Ranks begin together, and end within a step of each other.
    lead = abs(len(old) - len(new))
    if takes_turns and not same_prompts:
        return fall
    if same_prompts and is_whole and (kept or lead) and not takes_turns:
        return fall._replace(verdict="restart")
    if kept or lead > 1:
        return fall._replace(verdict="likely restart")
    before, after = ({prompt for block in side for prompt in block.prompts} for side in (old, new))
    return fall if not lead and before.isdisjoint(after) else fall._replace(verdict="unknown")


def _fields_apart(pairs: list[tuple[Block, Block]], fields: Fields) -> list[str]:
    """The fields that keep their value through a step, and have another when it comes again."""
    some = pairs[:3]
    before, after = (
        fields([place for pair in some for place in (pair[side].first, pair[side].last)])
        for side in (0, 1)
    )
    apart = []
    for name in after[0]:
        ours, theirs = ([repr(row.get(name)) for row in side] for side in (before, after))
        is_steady = ours[::2] == ours[1::2] and theirs[::2] == theirs[1::2]
        if is_steady and set(ours).isdisjoint(theirs):
            apart.append(name)
    return apart
