"""Sum up the per-token lists of every row, and keep those that the `tokens` table may need."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from xxhash import xxh3_64_intdigest

from rlgroup_frames._formats.base import Layout, Row
from rlgroup_frames._formats.token_lists import MISSING, TokenLists
from rlgroup_frames._transforms.mismatch import HIGH, LARGEST_GAP, LOW
from rlgroup_frames.schema._tokens import (
    FEW_BYTES,
    FEW_TOKENS,
    STORED_TOKENS,
    SUMS,
    TOKEN_FIGURES,
    TOKEN_LISTS,
    TOKENS_PER_STEP,
    WORST_PER_STEP,
)

# Tokens are summed while they are still in the processor's cache, and thinned less often.
_SUMMED_AT_ONCE, _THINNED_AT_ONCE = 1 << 15, 1 << 20
_FIGURES = {name: STORED_TOKENS.schema[name] for name in TOKEN_FIGURES}
_STEP = {"run_id": pl.String(), "split": pl.String(), "step": pl.Int64()}


class TokenKeeper:
    """Collects the per-token lists of one part's rows, and keeps a sample of them.

    A row that `is_sampled` or `is_worst` in its whole step is also so in any subset of the step.
    So `tokens` is the same however a log was cut into chunks and parts.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[Row, int, TokenLists]] = []
        # For the current chunk: each row's sums, and its lists under the same index.
        self._figures: list[tuple[Any, ...]] = []
        self._held: dict[int, TokenLists] = {}
        self._done: list[pl.DataFrame] = []
        self._n_waiting = self._n_unthinned = self._n_seen = 0
        # The memory that the kept lists take.
        self.size = 0

    def begin(self, layout: Layout, end: int) -> None:
        """Start on a chunk, which ends at that byte of its log."""
        self._layout, self._end, self._n_seen = layout, end, 0

    def add(self, row: Row, place: int) -> int:
        """Take over a row's lists, and return their length. `place` is its index in the part."""
        lists, row.token_lists = row.token_lists, None
        self._waiting.append((row, place, lists))
        if row.response_tokens is None:
            row.response_tokens = int(lists.in_loss.sum()) or None
        length = len(lists.in_loss)
        self._n_waiting += length
        if self._n_waiting > _SUMMED_AT_ONCE:
            self.sum_waiting()
        return length

    def sum_waiting(self) -> None:
        """Sum the waiting lists. It sets fields of their rows, so call it before writing those."""
        sums = sum_lists([lists for *_, lists in self._waiting])
        for (row, place, lists), own in zip(self._waiting, sums, strict=True):
            if row.logprob_error is None:
                row.logprob_error, row.logprob_shift = own[-2:]
            about = (place, len(lists.in_loss), _make_draw(row, lists), *own[:-2])
            about += (lists.is_unpaired, lists.surplus)
            self._held[len(self._figures)] = lists
            self._figures.append((*about, row.run_id, row.split, row.step))
        self._n_seen += self._n_waiting
        self._n_unthinned += self._n_waiting
        self._waiting, self._n_waiting = [], 0
        if self._n_unthinned > _THINNED_AT_ONCE:
            self.thin_out()

    def thin_out(self) -> None:
        """Drop the lists that cannot be needed, and put the rest into columns."""
        self._n_unthinned = 0
        if not self._figures:
            return
        rows = pl.DataFrame(self._figures, _FIGURES | _STEP, orient="row")
        layout, held = self._layout, self._held
        is_large = self._n_seen > FEW_TOKENS or self._end > FEW_BYTES
        if is_large and not (layout.all_tokens or layout.awaits_tokens):
            is_kept = rows.select(is_sampled(list(_STEP)) | is_worst(list(_STEP))).to_series()
            held = {index: held[index] for index in is_kept.arg_true()}
        packed = [_pack(held.get(n), no_text=layout.no_text) for n in range(len(rows))]
        lists = pl.DataFrame(packed, dict.fromkeys(TOKEN_LISTS, pl.Binary), orient="row")
        self._done.append(rows.drop(*_STEP).hstack(lists))
        self.size += int(self._done[-1].estimated_size())
        self._figures, self._held = [], {}

    def take_table(self) -> pl.DataFrame | None:
        """The table for the part's `.tokens` file, if there is one. The next part starts empty."""
        self.thin_out()
        done, self._done, self.size = self._done, [], 0
        return pl.concat(done) if done else None


def is_sampled(step: list[str]) -> pl.Expr:
    """The rows with the lowest `draw`, a stable random number, until their step has enough tokens.

    A row's own length is not counted, so long rollouts are as likely to be taken as short ones.
    """
    before = pl.col("length").cum_sum() - pl.col("length")
    shared = pl.when(pl.col("draw").is_first_distinct()).then(before).forward_fill()
    return shared.over(step, order_by="draw") < TOKENS_PER_STEP


def is_worst(step: list[str]) -> pl.Expr:
    """The rows of each step with the largest k3, or with values that are not finite."""
    mean = pl.col("sum_k3") / pl.col("n_tokens")
    k3 = pl.when(pl.col("n_non_finite") > 0).then(np.inf).otherwise(mean)
    rank = pl.int_range(pl.len()).over(step, order_by=[-k3.fill_null(-np.inf), "draw"])
    return k3.is_not_null() & (rank < WORST_PER_STEP)


def sum_lists(rollouts: Sequence[TokenLists]) -> list[tuple[Any, ...]]:
    """Each rollout's `SUMS`, `logprob_error` and `logprob_shift`.

    They are None unless it has both the sampler's and the trainer's logprobs.
    """
    found: list[tuple[Any, ...]] = [(None,) * (len(SUMS) + 2)] * len(rollouts)
    paired = {
        n: one
        for n, one in enumerate(rollouts)
        if one.sampler is not None and one.trainer is not None
    }
    if not paired:
        return found
    in_loss = np.concatenate([one.in_loss for one in paired.values()])
    sampler = np.concatenate([one.sampler for one in paired.values()])
    trainer = np.concatenate([one.trainer for one in paired.values()])
    lengths = np.array([len(one.in_loss) for one in paired.values()])
    starts = lengths.cumsum() - lengths

    def add_up(values: Any, dtype: Any = np.float64) -> Any:
        return np.add.reduceat(values, starts, dtype=dtype)

    with np.errstate(all="ignore"):
        gap = trainer - sampler
        counts = in_loss & np.isfinite(gap)
        # A token that does not count gets a ratio of 1, which is later subtracted from the sums.
        n_other = n_bad = np.zeros_like(lengths)
        if not counts.all():
            gap[~counts] = 0
            n_other = add_up(~counts, np.int64)
            is_bad = in_loss & ~counts & (sampler != MISSING) & (trainer != MISSING)
            n_bad = add_up(is_bad, np.int64)
        n, bounded = lengths - n_other, np.minimum(gap, LARGEST_GAP)
        ratio = np.exp(bounded)
        weight, total = np.minimum(ratio, HIGH), add_up(gap)
        error = np.maximum(ratio, 1 / np.maximum(ratio, np.exp(-LARGEST_GAP)))
        columns = [
            *(n, n_bad, total, add_up(np.abs(gap)), add_up(ratio - 1 - bounded)),
            *(add_up(weight) - n_other, add_up(weight * weight) - n_other),
            add_up((ratio < LOW) | (ratio > HIGH), np.int64),
            *((add_up(error) - n_other) / n, total / n),
        ]
    for index, own in zip(paired, zip(*(c.tolist() for c in columns), strict=True), strict=True):
        if own[0] or own[1]:
            found[index] = (*own[:-2], np.nan, None) if own[1] else own
    return found


def _make_draw(row: Row, lists: TokenLists) -> int:
    """A random number that is stable across audits and file names. A rollout's turns share it."""
    if row.turn is not None and row.rollout_id:
        return xxh3_64_intdigest(row.rollout_id.encode())
    side = lists.trainer if lists.sampler is None else lists.sampler
    opening = lists.token_ids or b"" if side is None else side[:64].tobytes()
    return xxh3_64_intdigest(opening, seed=row.source_line or 0)


def _pack(lists: TokenLists | None, *, no_text: bool) -> tuple[bytes | None, ...]:
    if lists is None:
        return (None,) * len(TOKEN_LISTS)
    words = (None, None) if no_text else (lists.token_ids, lists.texts)
    sides = (None if side is None else side.astype("<f8").tobytes() for side in lists[1:3])
    return (*words, lists.in_loss.tobytes(), *sides, lists.branches)
