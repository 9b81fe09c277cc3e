"""Discover the phrases that are rewarded or penalized, or that spread or die out.

First all n-grams of one to three tokens are scored. The best are extended to the phrase that they
nearly always appear in. Phrases that duplicate a better one are dropped.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from rlgroup_frames._measures.text.grams import Grams
from rlgroup_frames._measures.text.pushes import Array, Siblings
from rlgroup_frames._measures.text.tokens import ANY_NUMBER, Phrase, Tokens, use_ascii_boundaries

# A phrase is extended while it keeps this share of its responses. A possible hack must keep nearly
# all, so that the phrase has the rewarded words and no others.
_KEEPS = {"unearned": 0.95, "pushed": 0.75, "changed": 0.75}
# These say nothing by themselves.
_SMALL_WORDS = "a an the and or but so then if of to in on at by for with from as is are was be"
_SMALL_WORDS += " it its this that these i we you he she they s t can will have has do not"
FILLERS = {*_SMALL_WORDS.split(), *"'’\"()", ANY_NUMBER}
# Two phrases are duplicates if this share of the responses with either have both.
_ALIKE = 0.7
# How many phrases each score may add, and how many n-grams it may try.
_PER_SCORE, _TRIES = {"unearned": 6, "pushed": 16, "changed": 20}, 600
_MOST_SOURCES = 6
_COMPARED_CHARS = 1_000_000
_count = np.count_nonzero


def discover_phrases(rows: pl.DataFrame) -> tuple[list[Phrase], int]:
    """The notable phrases in whole groups that have `words`, and the number of tests made."""
    text = Tokens(rows["words"])
    if not len(text.ids):
        return [], 0
    grams, siblings = Grams(text), Siblings(rows, is_whole_run=True)
    if not grams.count:
        return [], 0
    scopes = list(_list_scopes(rows))
    scores = {
        "unearned": grams.score_pushes(siblings.unearned, siblings.group, scopes)[0],
        "pushed": np.maximum(*grams.score_pushes(siblings.advantage, siblings.group, scopes)),
        "changed": grams.score_changes(rows["step"].fill_null(0).rank("dense").to_numpy(), scopes),
    }
    return _pick_best(text, grams, scores), grams.count * len(scopes)


def compare_phrases(
    texts: pl.Series, is_later: pl.Series, alike: int
) -> list[tuple[str, float, float]]:
    """The phrases whose share differs most between two sets of texts, with both shares.

    `alike` texts count as one sample, since siblings share much of their wording.
    """
    stride = 1 + int(texts.str.len_bytes().sum()) // _COMPARED_CHARS
    texts, later = texts.gather_every(stride), is_later.gather_every(stride).to_numpy()
    if later.all() or not later.any() or not len((text := Tokens(texts)).ids):
        return []
    grams = Grams(text)
    found = []
    for phrase in _pick_best(
        text, grams, {"changed": grams.score_differences(~later, later, alike)}
    ):
        has = texts.str.contains(use_ascii_boundaries(phrase.pattern)).to_numpy()
        found.append((phrase.text, float(has[~later].mean()), float(has[later].mean())))
    return sorted(found, key=lambda row: -abs(row[2] - row[1]) * min(len(row[0]), 20))


def _pick_best(text: Tokens, grams: Grams, scores: dict[str, Array]) -> list[Phrase]:
    pool = list(_extend_best(text, grams, scores))
    kept: list[_Found] = []
    for found in pool:
        is_wanted = sum(other.why == found.why for other in kept) < _PER_SCORE[found.why]
        if is_wanted and not _is_fragment(found, pool) and not _is_duplicate(text, found, kept):
            kept.append(found)
    phrases = (text.make_phrase(found.start, len(found.tokens)) for found in kept)
    return list({phrase.text: phrase for phrase in phrases}.values())


@dataclass(frozen=True, eq=False)
class _Found:
    """A candidate: the score that found it, where it starts, and the responses that have it."""

    why: str
    tokens: list[int]
    start: Array
    # For each response, whether it has the phrase.
    responses: Array


def _extend_best(text: Tokens, grams: Grams, scores: dict[str, Array]) -> Iterator[_Found]:
    """The best n-grams under each score, extended into phrases."""
    covered = np.zeros(len(text.ids), bool)
    for why, score in scores.items():
        scored = np.flatnonzero(score > 0)
        order = scored[np.lexsort((-grams.sizes[scored], -score[scored].round(6)))[:_TRIES]]
        wanted = 2 * _PER_SCORE[why]
        for start, size in grams.locate(order):
            if covered[start + np.arange(size)[:, None]].all(axis=0).mean() > _ALIKE:
                continue
            start, size = text.extend(start, size, _KEEPS[why])
            tokens = text.get_ids(start, size)
            if size and (why == "unearned" or not {text.names[n] for n in tokens} <= FILLERS):
                covered[start + np.arange(size)[:, None]] = True
                responses = np.zeros(text.n_responses, bool)
                responses[text.response[start]] = True
                yield _Found(why, tokens, start, responses)
                wanted -= 1
                if not wanted:
                    break


def _is_fragment(found: _Found, pool: list[_Found]) -> bool:
    """Whether a phrase mostly appears inside longer ones, as "let me" does."""
    if found.why == "unearned":
        return False
    inside = np.zeros_like(found.responses)
    for other in pool:
        if len(other.tokens) > len(found.tokens) and _is_inside(found.tokens, other.tokens):
            inside |= other.responses
    return bool(2 * _count(inside & found.responses) > _count(found.responses))


def _list_scopes(rows: pl.DataFrame) -> Iterator[Array]:
    """Masks of the rollouts to test together: all, each third of the steps, each large source."""
    yield np.ones(len(rows), bool)
    step = rows["step"].fill_null(0).rank("dense").to_numpy()
    if step.max() >= 6:
        yield from ((3 * (step - 1) // step.max()) == third for third in range(3))
    sources = Counter(rows["data_source"].drop_nulls())
    for source, _ in sources.most_common(_MOST_SOURCES if len(sources) > 1 else 0):
        yield rows["data_source"].eq_missing(source).to_numpy()


def _is_duplicate(text: Tokens, found: _Found, kept: list[_Found]) -> bool:
    """Whether a phrase repeats a better one, or nearly always occurs with one."""
    words = {token for token in found.tokens if text.names[token].isalpha()}
    for other in kept:
        both = _count(found.responses & other.responses)
        either = _count(found.responses | other.responses)
        shared = len(words.intersection(other.tokens))
        is_inside = _is_inside(found.tokens, other.tokens) or _is_inside(other.tokens, found.tokens)
        if is_inside and 3 * both > either:
            return True
        if both > _ALIKE * either and (shared or 2 * _count(other.responses) < text.n_responses):
            return True
        together = both > _ALIKE * min(_count(found.responses), _count(other.responses))
        if 2 * shared > min(len(words), len(set(other.tokens))) and (together or shared > 1):
            return True
    return False


def _is_inside(part: list[int], whole: list[int]) -> bool:
    return any(whole[n : n + len(part)] == part for n in range(len(whole)))
