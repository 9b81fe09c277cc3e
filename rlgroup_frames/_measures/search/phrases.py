"""Choose the phrases in one kind of text that become measures.

There are far too many phrases to ask each the five questions. So all n-grams of one to three tokens
are *screened*: scored at once against the reward, the step and some flags. The best few of each
screen are extended into phrases.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from rlgroup_frames._measures.base import Kind, Measure
from rlgroup_frames._measures.search.sample import Sample
from rlgroup_frames._measures.search.stats import Array, compare_shares
from rlgroup_frames._measures.text.grams import Grams
from rlgroup_frames._measures.text.phrases import FILLERS
from rlgroup_frames._measures.text.tokens import Tokens, number_texts, use_ascii_boundaries
from rlgroup_frames._words import shorten

# How many characters of one kind of text are screened. A long text loses its middle.
_BUDGET = 1_500_000
_LEAST_Z = 4.0
_PER_SCREEN, _TRIED_PER_SCREEN, _MOST_PHRASES = 4, 150, 48
# Two phrases are duplicates if this share of the rollouts with either have both.
_ALIKE = 0.8
_STEP_BINS = 48
# These numbers mean something of their own, as in "exit 0" or "* 1".
_LITERALS = ("0", "1")
# What is quoted around a phrase.
_BEFORE, _AFTER = r"(?:[^ \n]+ +){0,8}[^ \n]*", r"[^\n]{0,80}"


@dataclass(frozen=True, eq=False)
class Channel:
    """One kind of text, and the words for a rollout that has or lacks a phrase in it."""

    kind: Kind
    says: str
    lacks: str
    text: pl.Expr
    sources: tuple[str, ...] = ()


def find_phrases(
    sample: Sample, channel: Channel, texts: pl.Series, weights: list[Array], flags: list[Array]
) -> tuple[list[tuple[Measure, Array]], int]:
    """The phrases of a channel's `texts` with their values, and how many were screened.

    `weights` are rewards minus their siblings' mean. `flags` are 1, 0 or NaN for each rollout.
    """
    if texts.count() < 16 or not len((tokens := Tokens(fit_budget(texts), _LITERALS)).ids):
        return [], 0
    grams = Grams(tokens)
    if not grams.count:
        return [], 0
    screens = [*_screen_by_reward(sample, grams, weights), *_screen_by_step(sample, grams)]
    screens += [_screen_by_flag(grams, flag) for flag in flags]
    measures, early = {}, np.flatnonzero(sample.is_early)
    distinct, numbers = number_texts(texts)
    for start, size in _pick(tokens, grams, screens):
        phrase = tokens.make_phrase(start, size)
        pattern = use_ascii_boundaries(phrase.pattern)
        has, says = channel.text.fill_null("").str.contains(pattern), channel.says
        quote = channel.text.str.extract(f"({_BEFORE}(?:{pattern}){_AFTER})")
        values = distinct.str.contains(pattern).to_numpy()[numbers]
        # If nearly all early rollouts have the phrase, flag its absence instead.
        if np.isin(early, tokens.response[start]).mean() > 0.8:
            has, says, quote = ~has, channel.lacks, channel.text.str.tail(140)
            values = ~values
        measure = Measure(
            phrase.text,
            has,
            channel.kind,
            f'{says} "{shorten(phrase.text, 90)}"',
            quote=quote,
            sources=(*channel.sources, phrase.text),
        )
        measures[phrase.text] = measure, values
    return list(measures.values()), grams.count


def fit_budget(texts: pl.Series, budget: int = _BUDGET) -> pl.Series:
    """Cut the middle out of the longest texts, until all fit in `budget` characters."""
    most = 8000
    lengths = texts.str.len_chars()
    while most > 200 and lengths.clip(upper_bound=most).sum() > budget:
        most = int(0.8 * most)
    ends = texts.str.head(most // 2) + "\n" + texts.str.tail(most // 2)
    return texts.zip_with((lengths <= most).fill_null(True), ends)


def _screen_by_reward(sample: Sample, grams: Grams, weights: list[Array]) -> Iterator[Array]:
    # A hack that has taken over no longer differs among siblings, so each third is tried too.
    third = np.digitize(sample.step, np.quantile(sample.step, [1 / 3, 2 / 3]), right=True)
    scopes = [sample.in_training, *(sample.in_training & (third == n) for n in range(3))]
    for weight in weights:
        yield from grams.score_pushes(weight, sample.group, scopes)


def _screen_by_step(sample: Sample, grams: Grams) -> Iterator[Array]:
    """Z-scores for n-grams that rise, that fall, and that spike in some stretch of the steps."""
    steps = np.unique(sample.step[sample.in_training])
    n_bins = min(len(steps), _STEP_BINS)
    if n_bins < 4:
        return
    bins = np.searchsorted(steps, sample.step).clip(max=len(steps) - 1) * n_bins // len(steps)
    hits = grams.count_by(np.where(sample.in_training, bins, n_bins), n_bins + 1)[:, :-1]
    # A row for each edge between bins, so that NumPy works along the many phrases.
    hits = np.pad(np.ascontiguousarray(hits.T, np.float32).cumsum(axis=0), ((1, 0), (0, 0)))
    cases = np.r_[0, np.bincount(bins[sample.in_training], minlength=n_bins).cumsum()]
    cases = cases.astype(np.float32)[:, None]
    share = hits[-1] / cases[-1]
    excess = (hits - share * cases) / np.sqrt(share * (1 - share) + 1e-3)
    later = excess[1:-1] / np.sqrt(cases[1:-1] * (1 - cases[1:-1] / cases[-1]))
    rise, fall = -later.min(axis=0), later.max(axis=0)
    # Siblings share much of their wording, which halves a z-score.
    yield rise / 2
    yield fall / 2
    stretches = [
        ((excess[width:] - excess[:-width]) / np.sqrt(cases[width:] - cases[:-width])).max(axis=0)
        for width in (1, 3, n_bins // 4)
    ]
    # Subtract the trends, which would otherwise crowd out the spikes.
    yield (np.max(stretches, axis=0) - np.maximum(rise, fall)).clip(0) * 2


def _screen_by_flag(grams: Grams, flag: Array) -> Array:
    n_in, n_out = (flag == 1).sum(), (flag == 0).sum()
    counts = grams.count_by(np.where(np.isfinite(flag), flag, 2).astype(np.intp), 3)
    z = compare_shares(counts[:, 1], n_in, counts[:, 0], n_out)
    is_large = np.abs(counts[:, 1] / max(n_in, 1) - counts[:, 0] / max(n_out, 1)) > 0.1
    return z * is_large / 1.5


def _pick(tokens: Tokens, grams: Grams, screens: list[Array]) -> Iterator[tuple[Array, int]]:
    """The starts and size of each phrase."""
    taken = np.zeros((0, tokens.n_responses), np.float32)
    covered = np.zeros(len(tokens.ids), bool)
    for scores in screens:
        sure, wanted = np.flatnonzero(scores >= _LEAST_Z), _PER_SCREEN
        order = sure[np.lexsort((-grams.sizes[sure], -scores[sure].round(3)))[:_TRIED_PER_SCREEN]]
        for start, size in grams.locate(order):
            if not wanted or len(taken) == _MOST_PHRASES:
                break
            if covered[start].mean() > _ALIKE:
                continue
            has = np.zeros(tokens.n_responses, np.float32)
            has[tokens.response[start]] = 1
            both = taken @ has
            if (both > _ALIKE * (taken.sum(axis=1) + has.sum() - both)).any():
                continue
            start, size = tokens.extend(start, size, keeps=0.9)
            if size and not {tokens.names[n] for n in tokens.get_ids(start, size)} <= FILLERS:
                covered[start + np.arange(size)[:, None]] = True
                taken, wanted = np.vstack([taken, has]), wanted - 1
                yield start, size
