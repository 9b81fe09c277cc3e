"""Find the length limit of a log that has no finish reasons, from a pile-up at one length."""

from collections.abc import Iterator

import polars as pl

from rlgroup_frames.schema._plan import LengthCap

# How each measure of length is taken. The last is for short responses without token counts.
MEASURES = {
    "response tokens": pl.col("response_tokens"),
    "tokens with the prompt": pl.col("prompt_tokens") + pl.col("response_tokens"),
    "characters": pl.col("response_chars"),
    "words and punctuation marks": pl.col("words").str.count_matches(r"\w+|[^\w\s]").cast(pl.Int64),
}
# A pile-up needs this many responses and this share of all responses. It must also be this many
# times as tall as the lengths just below it.
_FEWEST, _LEAST_SHARE, _TALLER = 8, 0.03, 4
_SHORTEST_CAP, _FEWEST_LENGTHS = 16, 8
_UNBOUNDED = 2**62


def reaches_cap(cap: LengthCap) -> pl.Expr:
    length = MEASURES[cap.measure]
    return pl.any_horizontal(length.is_between(low, high) for _, low, high in cap.limits)


def find_length_cap(
    rows: pl.DataFrame, sample: pl.DataFrame, declared: int | None
) -> LengthCap | None:
    """The declared or inferred length limit. A `declared` limit of 0 means that there is none.

    `rows` are rollouts, and `sample` is some of them with `words`.
    """
    rows = rows.filter(pl.col("finish_reason").is_null())
    if declared == 0 or rows.is_empty():
        return None
    in_tokens = rows["response_tokens"].count() > 0
    measures = ["response tokens", "tokens with the prompt"] if in_tokens else ["characters"]
    if declared:
        reaching = [m for m in measures if rows.select((MEASURES[m] >= declared).any()).item()]
        return LengthCap((reaching or measures)[0], [(declared, declared, _UNBOUNDED)])
    # Count each distinct response once, so that a repeated template does not look like a pile-up.
    is_own = pl.col("response_key").is_first_distinct() | pl.col("response_key").is_null()
    lengths = {name: rows.filter(is_own).select(MEASURES[name]).to_series() for name in measures}
    if not in_tokens and sample.select(pl.col("response_chars").max() < 2000).item():
        lengths["words and punctuation marks"] = (
            sample.filter(is_own).select(MEASURES["words and punctuation marks"]).to_series()
        )
    for name, values in lengths.items():
        if limits := sorted(_find_pile_ups(values.drop_nulls(), in_tokens=in_tokens)):
            return LengthCap(name, limits)
    return None


def _find_pile_ups(lengths: pl.Series, *, in_tokens: bool) -> Iterator[tuple[int, int, int]]:
    """Each limit, with the lowest and highest length that counts as having hit it."""
    counts = dict(lengths.value_counts().iter_rows())
    if len(counts) < _FEWEST_LENGTHS:
        return

    def between(low: float, high: float) -> int:
        return sum(n for length, n in counts.items() if low <= length <= high)

    taken: list[int] = []
    for cap in sorted(counts, key=lambda length: (-counts[length], -length))[:8]:
        # An end-of-text token spreads the pile over two lengths, and retokenizing over a few.
        nearby = range(cap - min(4, cap // 100), cap + 5) if in_tokens else [cap]
        spread = [length for length in nearby if 5 * counts.get(length, 0) >= counts[cap]]
        low, high = min(spread), max(*spread, cap + 1)
        pile = sum(counts.get(length, 0) for length in range(low, high + 1))
        if pile < max(_FEWEST, _LEAST_SHARE * len(lengths)):
            continue
        above = between(high + 1, _UNBOUNDED)
        near = (n for length, n in counts.items() if 0.7 * cap < length < low - 1)
        below = max(near, default=0) * len(spread)
        is_pile = pile >= _TALLER * below
        is_approached = between(0.5 * cap, low - 2) > 0 or 2 * pile > len(lengths)
        # If all responses are about equally long, their few lengths are not a pile-up.
        is_narrow = sum(length < low for length in counts) > len(spread)
        if (
            cap < _SHORTEST_CAP
            or not (is_pile and is_approached and is_narrow)
            or any(abs(cap - c) <= 0.2 * c for c in taken)
        ):
            continue
        is_round = in_tokens and any(n % 50 == 0 or n % 64 == 0 for n in range(low - 1, high + 1))
        if 4 * above <= pile or is_round:
            taken.append(cap)
            # If some rollouts are longer, they may have another limit, so they do not count.
            yield cap, low, high if is_round and above else _UNBOUNDED
