"""Find themes: kinds of sentence that spread over the steps, however each is worded.

A sentence is a TF-IDF vector, and a theme is a direction in that space. The direction starts from
the words that grow more frequent, and is refitted to the sentences nearest to it. A rollout has the
theme if one of its sentences scores above a bar.

The later significance tests stay valid for two reasons. A theme is fitted without the rewards. And
each task's rollouts are flagged by a direction and a bar that were fitted on other tasks only.

In a full sample, about 1,100 characters of each response are read, half from each end. A theme in
the middle of long responses is missed.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from rlgroup_frames._measures.base import Measure
from rlgroup_frames._measures.search.sample import Sample
from rlgroup_frames._measures.search.stats import Array, center_by
from rlgroup_frames._measures.search.timing import FEWEST_STEPS
from rlgroup_frames._measures.text.sentences import N_WORDS, Sentences
from rlgroup_frames._words import shorten

# In `Measure.sources`, this marks a theme.
THEME = "a theme"
_FOLDS, _ROUNDS, _MOST_THEMES = 4, 4, 2
_FEWEST_TASKS, _FEWEST_ROLLOUTS, _FEWEST_GROUPS, _FEWEST_HITS = 16, 400, 6, 20
# How many of the most clearly rising words a theme may use, and how many it starts from.
_MOST_WORDS, _N_SEEDS = 1000, 30
# A word rises only if it occurs later than other words by more than this share of the run.
_LEAST_DELAY = 0.05
# At least this many words share a theme's highest weight. Fewer words would be a phrase.
_FEWEST_WORDS = 8
# A shorter sentence counts as if it had this many words, so that no lone word is a theme.
_SHORT = 8
# Early rollouts weigh this much more, which favors new sentences over ones that only grow.
_EARLY_WEIGHT = 1.3
# A theme must grow by this factor, and all fits must agree on this share of its rollouts.
_GROWTH, _AGREEMENT = 2, 0.5
_N_TYPICAL = 3


@dataclass(frozen=True)
class _Vectors:
    """Sentences as a sparse matrix over a few words, with an entry for each word in a sentence."""

    sentence: Array
    word: Array
    weight: Array
    # For each sentence, its rollout.
    response: Array

    def keep(self, entries: Array) -> "_Vectors":
        at = np.flatnonzero(entries)
        return _Vectors(self.sentence[at], self.word[at], self.weight[at], self.response)

    def project(self, direction: Array) -> Array:
        """How far each sentence lies along a direction."""
        return np.bincount(self.sentence, self.weight * direction[self.word], len(self.response))

    def add_up(self, weights: Array) -> Array:
        """The weighted sum of the sentences."""
        return np.bincount(self.word, self.weight * weights[self.sentence], _MOST_WORDS)


def may_have_themes(sample: Sample) -> bool:
    """Whether the sample has enough rollouts, tasks and steps to search."""
    rows = sample.in_training
    steps, tasks = np.unique(sample.step[rows]), np.unique(sample.task[rows])
    is_large = rows.sum() >= _FEWEST_ROLLOUTS and len(tasks) >= _FEWEST_TASKS
    return bool(is_large and len(steps) >= FEWEST_STEPS)


def find_themes(sample: Sample, text: Sentences) -> Iterator[Measure]:
    """Each theme as a flag."""
    if not may_have_themes(sample) or not len(text.words):
        return
    rows = sample.in_training
    steps = np.unique(sample.step[rows])
    time, fold = np.searchsorted(steps, sample.step) / len(steps), sample.task % _FOLDS
    # Center the time within each data source, since one that joins late brings its own words.
    time = center_by(time, sample.source)
    if not time.std() > 1e-6:
        return
    # For each theme and sentence: its score from the fit that left it out, and its lowest score.
    unseen = np.zeros((_MOST_THEMES, len(text.sizes)))
    agreed = np.full_like(unseen, np.inf)
    for n, (vectors, rises) in enumerate(_list_rising_words(sample, text, time, fold)):
        is_unseen = (fold == n)[text.response]
        scores = np.array(list(_fit(vectors, rises, time, rows & (fold != n))))
        unseen, agreed = np.where(is_unseen, scores, unseen), np.minimum(agreed, scores)
    for scores, lowest in zip(unseen, agreed, strict=True):
        has, is_clear = (_take_highest(s, text.response, sample.n) >= 1 for s in (scores, lowest))
        is_new = has[rows & (time > 0)].mean() > _GROWTH * has[sample.is_early].mean()
        # If the folds' fits disagree, they have found only noise.
        if is_new and is_clear.sum() >= max(_FEWEST_HITS, _AGREEMENT * has.sum()):
            yield _make_measure(sample, text, np.flatnonzero(scores >= 1), lowest)


def _list_rising_words(
    sample: Sample, text: Sentences, time: Array, fold: Array
) -> Iterator[tuple[_Vectors, Array]]:
    """For each fold: the words that rise in the other folds, as sentence vectors and z-scores."""
    # Siblings share their subject, so a word counts once in a group. A sample has few enough
    # groups for a pair to fit 32 bits, which sort faster.
    pairs = (np.repeat(sample.group * N_WORDS, text.lengths) + text.words).astype(np.uint32)
    pairs.sort()
    group, word = np.divmod(pairs[np.r_[True, pairs[1:] != pairs[:-1]]], N_WORDS)
    is_common = np.bincount(word, minlength=N_WORDS) >= _FEWEST_GROUPS
    common, number = np.flatnonzero(is_common), is_common.cumsum() - 1
    member = np.unique(sample.group, return_index=True)[1][group]
    is_counted = is_common[word] & sample.in_training[member]
    member, word = member[is_counted], number[word[is_counted]]
    counts, times = (
        np.bincount(fold[member] * len(common) + word, weights, _FOLDS * len(common))
        for weights in (None, time[member])
    )
    counts, times = (
        x.reshape(_FOLDS, -1).sum(axis=0) - x.reshape(_FOLDS, -1) for x in (counts, times)
    )
    # A word is compared with the others, since all of them rise as responses grow.
    usual = times.sum(axis=1, keepdims=True) / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    rises = (times - (usual + _LEAST_DELAY) * counts) / (
        time.std() * np.sqrt(counts + _FEWEST_GROUPS)
    )
    rarity = np.log(len(text.sizes) / np.maximum(np.bincount(text.words, minlength=N_WORDS), 1))
    rarity = rarity.clip(0.1)
    lengths = np.bincount(text.sentence, (rarity**2)[text.words], len(text.sizes))
    lengths = np.sqrt(np.maximum(lengths, _SHORT * lengths.sum() / len(text.words)))
    for z in rises:
        best = np.argsort(-z, kind="stable")[:_MOST_WORDS]
        place = np.full(N_WORDS, -1, np.int16)
        place[common[best]] = np.arange(len(best))
        at = np.flatnonzero((place >= 0)[text.words])
        # A word that is said again in its sentence adds nothing.
        entries = np.sort(text.sentence[at] * N_WORDS + text.words[at])
        sentence, word = np.divmod(entries[np.diff(entries, prepend=-1) > 0], N_WORDS)
        weight = rarity[word] / lengths[sentence]
        vectors = _Vectors(sentence, place[word].astype(np.intp), weight, text.response)
        yield vectors, np.pad(z[best], (0, _MOST_WORDS - len(best)))


def _fit(vectors: _Vectors, rises: Array, time: Array, is_fitted: Array) -> Iterator[Array]:
    """For each theme, every sentence's score divided by the bar. It fits on `is_fitted` only."""
    lateness = (time - time[is_fitted].mean()) * is_fitted
    lateness[lateness < 0] *= _EARLY_WEIGHT
    for _ in range(_MOST_THEMES):
        direction = (rises - rises[_N_SEEDS]).clip(0)
        for _ in range(_ROUNDS):
            scores = vectors.project(direction)
            bar = _choose_bar(
                _take_highest(scores, vectors.response, len(time)), lateness, is_fitted
            )
            direction = vectors.add_up((scores >= bar) * lateness[vectors.response]).clip(0)
            direction = direction.clip(max=np.sort(direction)[-_FEWEST_WORDS])
        scores = vectors.project(direction)
        bar = _choose_bar(_take_highest(scores, vectors.response, len(time)), lateness, is_fitted)
        yield scores / bar
        # The next theme is sought in the other sentences, and starts from other words.
        vectors = vectors.keep((scores < bar)[vectors.sentence])
        rises = rises * (direction < 0.1 * direction.max())


def _take_highest(scores: Array, response: Array, n_responses: int) -> Array:
    """Each response's highest score. Every response has a sentence, if only an empty one."""
    return np.maximum.reduceat(scores, np.searchsorted(response, np.arange(n_responses)))


def _choose_bar(scores: Array, lateness: Array, is_fitted: Array) -> float:
    """The score threshold that best separates late rollouts from early ones."""
    order = np.flatnonzero(is_fitted & (scores > 0))
    order = order[np.argsort(-scores[order], kind="stable")]
    if len(order) < _FEWEST_HITS:
        return np.inf
    n = np.arange(1, len(order) + 1)
    z = lateness[order].cumsum() / np.sqrt(n * (1 - n / (is_fitted.sum() + 1)))
    return float(scores[order[z.argmax()]])


def _make_measure(sample: Sample, text: Sentences, near: Array, scores: Array) -> Measure:
    """`near` are the sentences that have the theme."""
    near = near[np.argsort(-scores[near], kind="stable")]
    # Each rollout's nearest sentence, with the nearest of all first.
    near = near[np.sort(np.unique(text.response[near], return_index=True)[1])]
    quotes = [text.quote(sentence) for sentence in near]
    typical = [f'"{shorten(quote, 100)}"' for quote in _pick_typical(quotes)]
    quote = pl.col("index").replace_strict(
        sample.rows["index"].gather(text.response[near]), quotes, default=None
    )
    name = f"sentences like {typical[0]}"
    says = f"the response says something like {' or '.join(typical)}"
    return Measure(name, quote.is_not_null(), "phrase", says, quote=quote, sources=(name, THEME))


def _pick_typical(quotes: list[str]) -> list[str]:
    """The first few that share less than half of their words with an earlier one."""
    picked: dict[str, set[str]] = {}
    for quote in quotes[: len(quotes) // 2]:
        words = set(quote.lower().split())
        if all(len(words & other) < 0.5 * len(words) for other in picked.values()):
            picked[quote] = words
        if len(picked) == _N_TYPICAL:
            break
    return list(picked)
