"""Score all frequent n-grams of one to three tokens at once."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from rlgroup_frames._measures.text.pushes import Array
from rlgroup_frames._measures.text.tokens import Tokens

_FEWEST_RESPONSES = 8
# Among so many n-grams, a lower z-score may be chance.
LEAST_Z = 3.5
# Siblings share much of their wording, so this many of them count as one sample.
ALIKE_SIBLINGS = 4


class Grams:
    """The n-grams that enough responses have, and which responses have each."""

    def __init__(self, text: Tokens) -> None:
        grams, responses, sizes, at, occurrences = [], [], [], [], []
        self.count, places, keys = 0, np.arange(len(text.ids)), text.ids
        is_followed = text.response[1:] == text.response[:-1]
        for size in (1, 2, 3):
            keys, places = _sort_by_key(keys, places)
            owners, is_new_key = text.response[places], _mark_run_starts(keys)
            is_new_pair = is_new_key | _mark_run_starts(owners)
            firsts = np.flatnonzero(is_new_key)
            is_frequent = np.add.reduceat(is_new_pair, firsts, dtype=np.int32) >= _FEWEST_RESPONSES
            lengths = np.diff(firsts, append=len(keys))
            kept, n_found = np.repeat(is_frequent, lengths), int(is_frequent.sum())
            numbers = np.repeat(np.arange(self.count, self.count + n_found), lengths[is_frequent])
            places = places[kept]
            grams.append(numbers[is_new_pair[kept]])
            responses.append(owners[kept & is_new_pair])
            at.append(places)
            occurrences.append(lengths[is_frequent])
            sizes.append(np.full(n_found, size))
            self.count += n_found
            if size < 3:
                # A longer n-gram can be frequent only if it begins and ends with frequent ones.
                begun = np.full(len(text.ids), -1)
                begun[places] = numbers
                places = np.flatnonzero((begun[:-1] >= 0) & (begun[1:] >= 0) & is_followed)
                keys = begun[places] * len(text.names) + text.ids[places + size]
        # The token positions of all occurrences, by n-gram, and where each n-gram's positions
        # begin.
        self._places = np.concatenate(at)
        self._edges = np.r_[0, np.concatenate(occurrences).cumsum()]
        self._gram, self._response = np.concatenate(grams), np.concatenate(responses)
        self.sizes = np.concatenate(sizes)
        # The index of each n-gram's first (n-gram, response) pair. The pairs are sorted.
        self._firsts = np.flatnonzero(_mark_run_starts(self._gram))

    def locate(self, grams: Array) -> Iterator[tuple[Array, int]]:
        """For each of these n-grams: where its occurrences start, and its size."""
        for gram in grams.tolist():
            yield self._places[self._edges[gram] : self._edges[gram + 1]], int(self.sizes[gram])

    def count_by(self, classes: Array, n_classes: int) -> Array:
        """For each n-gram and class, how many responses of that class have the n-gram."""
        cells = self._gram * n_classes + classes[self._response]
        return np.bincount(cells, minlength=self.count * n_classes).reshape(-1, n_classes)

    def score_pushes(self, weight: Array, group: Array, scopes: list[Array]) -> tuple[Array, Array]:
        """For each n-gram, the z-scores for being rewarded and being penalized, or 0 for chance.

        Each is the largest over the scopes. The rows of a group must be adjacent, and `weight` must
        sum to 0 within each group.
        """
        if not weight.any():
            return np.zeros(self.count), np.zeros(self.count)
        is_start = _mark_run_starts(group[self._response])
        is_start[self._firsts] = True
        starts = np.flatnonzero(is_start)
        push = np.add.reduceat(weight[self._response], starts)
        member, firsts = self._response[starts], np.searchsorted(starts, self._firsts)
        z = np.array(
            [
                np.add.reduceat(inside, firsts) / np.sqrt(np.add.reduceat(inside**2, firsts) + 1e-9)
                for inside in (push * scope[member] for scope in scopes)
            ]
        )
        up, down = z.max(axis=0), -z.min(axis=0)
        return np.where(up >= LEAST_Z, up, 0), np.where(down >= LEAST_Z, down, 0)

    def score_changes(self, step: Array, scopes: list[Array]) -> Array:
        """For each n-gram, how far its share moves from the first steps to the last, or 0."""
        edges = [math.ceil(step.max() / parts) for parts in (4, 12)]
        best = np.zeros(self.count)
        for scope, edge in product(scopes, edges if step.max() > 1 else ()):
            early, late = scope & (step <= edge), scope & (step > step.max() - edge)
            if early.any() and late.any():
                best = np.maximum(best, self.score_differences(early, late, ALIKE_SIBLINGS))
        return best

    def score_differences(self, first: Array, second: Array, alike: int) -> Array:
        """For each n-gram, how far its share differs between two sets of responses, or 0."""
        a, b = (
            np.add.reduceat(side[self._response], self._firsts, dtype=np.int32) / side.sum()
            for side in (first, second)
        )
        mean = (a + b) / 2
        error = np.sqrt(mean * (1 - mean) * alike * (1 / first.sum() + 1 / second.sum()))
        return np.where(np.abs(b - a) > LEAST_Z * error, np.abs(b - a), 0)


def _mark_run_starts(values: Array) -> Array:
    differs = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=differs[1:])
    return differs


def _sort_by_key(keys: Array, places: Array) -> tuple[Array, Array]:
    """Sort both by key and then by place. Sorting one packed number is faster than argsort."""
    bits = int(places.max(initial=0)).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        order = np.lexsort((places, keys))
        return keys[order], places[order]
    packed = keys << bits
    packed |= places
    packed.sort()
    return packed >> bits, packed & ((1 << bits) - 1)
