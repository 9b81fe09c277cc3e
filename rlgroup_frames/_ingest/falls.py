"""Decide whether a *fall*, a place where a log's step number goes back, is a restart.

A restarted trainer writes whole steps again, in order. Other falls are harmless: asynchronous
workers and sorted files interleave parts of steps, and ranks or data sources repeat the same steps
with other data.
"""

import re
from collections.abc import Callable, Iterator
from statistics import median
from typing import Literal, NamedTuple

import polars as pl

from rlgroup_frames._io.records import Record

# The steps of one run may differ in size by this factor.
SIZE_SLACK = 1.5
# Earlier attempts count as false starts if the last launch has this many times their steps.
_MUCH_LONGER = 10
# If such a field differs across a fall, it is no restart. `pooling.py` asks about some of them.
_NAMES_A_PART = re.compile(
    r"rank|shard|worker|actor|gpu|device|node|replica|source|dataset|domain|env|turn|epoch|round"
    r"|iter|model|policy|experiment|exp_name|checkpoint|ckpt|method|variant",
    re.IGNORECASE,
)

# Takes row indexes, and returns the logged fields of those rows.
Fields = Callable[[list[int]], list[Record]]


class Block(NamedTuple):
    """Adjacent rows of one step."""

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
    """The falls that may be restarts. `rows` have a `place`, a `step` and a `prompt`."""
    passes = _split_into_passes(rows)
    falls = list(_judge_all(passes, fields))
    if any(fall.verdict == "same launch" for fall in falls):
        if _follows_false_starts(passes, fields):
            return [Fall(passes[-2][-1], passes[-1][0], "likely restart")]
        # This log also has harmless falls, so only certain restarts count.
        return [fall for fall in falls if fall.verdict == "restart"]
    return falls


def _follows_false_starts(passes: list[list[Block]], fields: Fields) -> bool:
    """Whether a few short attempts are followed by one long launch from the first step."""
    *earlier, last = passes
    early_blocks = [block for blocks in earlier for block in blocks]
    if len(last) < _MUCH_LONGER * len(early_blocks) or last[0].step > min(
        block.step for block in early_blocks
    ):
        return False
    is_whole = SIZE_SLACK * last[0].rows >= median(block.rows for block in last)
    differing = _find_differing_fields(list(zip(earlier[0], last, strict=False)), fields)
    return is_whole and not any(map(_NAMES_A_PART.search, differing))


def _split_into_passes(rows: pl.DataFrame) -> list[list[Block]]:
    """Split the rows at each fall, so that the steps rise within each pass."""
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
        # Workers that take turns each continue from the step after their last one.
        takes_turns = n < len(passes) and passes[n][0].step == old[-1].step + 1
        yield _judge(held, old, again, fields, takes_turns=takes_turns)
        held += again


def _judge(
    kept: list[Block], old: list[Block], new: list[Block], fields: Fields, *, takes_turns: bool
) -> Fall:
    """Judge one fall. If it is a restart, `new` replaces `old` and continues from `kept`."""
    fall, pairs = Fall(old[-1], new[0], "same launch"), list(zip(old, new, strict=False))
    usual = median(block.rows for block in [*kept[-5:], *old[:-1]] or old)
    is_whole = SIZE_SLACK * min(old[0].rows, new[0].rows) >= usual
    # A new launch may be partway through its first step, repeating the prompts of a full step.
    has_begun = len(new) == 1 and old[0].rows >= usual and new[0].prompts <= old[0].prompts
    if (
        any(a.step != b.step for a, b in pairs)
        or not (is_whole or has_begun)
        or all(block.rows == len(block.prompts) for block in new)
    ):
        return fall
    differing = _find_differing_fields(pairs, fields)
    if any(map(_NAMES_A_PART.search, differing)):
        return fall
    fall = fall._replace(field=next(iter(differing), None))
    asked_again = sum(len(a.prompts & b.prompts) for a, b in pairs)
    same_prompts = 2 * asked_again > sum(min(len(a.prompts), len(b.prompts)) for a, b in pairs)
    # Ranks begin together, and end within a step of each other.
    length_gap = abs(len(old) - len(new))
    if takes_turns and not same_prompts:
        return fall
    if same_prompts and is_whole and (kept or length_gap) and not takes_turns:
        return fall._replace(verdict="restart")
    if kept or length_gap > 1:
        return fall._replace(verdict="likely restart")
    before, after = ({prompt for block in side for prompt in block.prompts} for side in (old, new))
    return fall if not length_gap and before.isdisjoint(after) else fall._replace(verdict="unknown")


def _find_differing_fields(pairs: list[tuple[Block, Block]], fields: Fields) -> list[str]:
    """The fields that are constant within a step, but differ when the step is repeated."""
    some = pairs[:3]
    before, after = (
        fields([place for pair in some for place in (pair[side].first, pair[side].last)])
        for side in (0, 1)
    )
    differing = []
    for name in after[0]:
        ours, theirs = ([repr(row.get(name)) for row in side] for side in (before, after))
        is_steady = ours[::2] == ours[1::2] and theirs[::2] == theirs[1::2]
        if is_steady and set(ours).isdisjoint(theirs):
            differing.append(name)
    return differing
