"""Score every frequent run of one to three tokens at once."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from rlgroup_frames._measures.text.pushes import Array
from rlgroup_frames._measures.text.tokens import Tokens

_FEWEST_RESPONSES = 8
# Less than this is chance, among so many candidates.
LEAST_Z = 3.5
# Siblings share much of their wording, so this many of them count as one sample.
ALIKE_SIBLINGS = 4


class Grams:
    """The runs of one to three tokens that enough responses have, and which responses those are."""

    def __init__(self, text: Tokens) -> None:
        self._at: list[Array] = []
        grams, responses, sizes = [], [], []
        self.count, current = 0, np.zeros(len(text.ids), np.int64)
        places = np.arange(len(text.ids))
        for size in (1, 2, 3):
            # Only a frequent run can begin a frequent longer one.
            inside = places + size <= len(text.ids)
            places, current = places[inside], current[inside]
            inside = text.response[places] == text.response[places + size - 1]
            places, current = places[inside], current[inside]
            keys = current * len(text.names) + text.ids[places + size - 1]
            # Responses are in order, so a stable sort leaves them so within each key.
            order = _stable_order(keys)
            keys, owners = keys[order], text.response[places[order]]
            is_new_key = np.diff(keys, prepend=-1) != 0
            is_new_pair = is_new_key | (np.diff(owners, prepend=-1) != 0)
            distinct = np.cumsum(is_new_key) - 1
            is_frequent = np.bincount(distinct, is_new_pair) >= _FEWEST_RESPONSES
            numbers = np.where(is_frequent, np.cumsum(is_frequent) - 1, -1)[distinct]
            kept = is_new_pair & (numbers >= 0)
            grams.append(numbers[kept] + self.count)
            responses.append(owners[kept])
            current[order] = numbers
            places, current = places[current >= 0], current[current >= 0]
            self._at.append((places, current + self.count))
            sizes.append(np.full(is_frequent.sum(), size))
            self.count += int(is_frequent.sum())
        self._gram, self._response = np.concatenate(grams), np.concatenate(responses)
        self.sizes = np.concatenate(sizes)
        # Where each run of tokens begins among those pairs, which are in order.
        self._firsts = np.flatnonzero(np.diff(self._gram, prepend=-1))

    def places(self, grams: Array) -> Iterator[tuple[Array, int]]:
        """For each of these: where its occurrences start, and its size."""
        rank = np.full(self.count, -1, np.int16)  # numbers this small sort in linear time
        rank[grams] = np.arange(len(grams))
        found = []
        for places, numbers in self._at:
            ranks = rank[numbers]
            wanted = np.flatnonzero(ranks >= 0)
            order = wanted[np.argsort(ranks[wanted], kind="stable")]
            found.append((places[order], np.searchsorted(ranks[order], np.arange(len(grams) + 1))))
        for n, size in enumerate(self.sizes[grams].tolist()):
            places, edges = found[size - 1]
            yield places[edges[n] : edges[n + 1]], size

    def count_by(self, classes: Array, n_classes: int) -> Array:
        """Per run of tokens and class, how many responses of that class have it."""
        cells = self._gram * n_classes + classes[self._response]
        return np.bincount(cells, minlength=self.count * n_classes).reshape(-1, n_classes)

    def best_z(self, weight: Array, group: Array, scopes: list[Array], *, signed: bool) -> Array:
        """Per run of tokens, the push's z-score in the scope where it is largest, or else 0.

        The rows of a group must be adjacent, and `weight` must sum to 0 within each.
        """
        if not weight.any():
            return np.zeros(self.count)
        of_pair = group[self._response]
        starts = np.flatnonzero(np.diff(self._gram, prepend=-1) | np.diff(of_pair, prepend=-1))
        push = np.add.reduceat(weight[self._response], starts)
        gram, member = self._gram[starts], self._response[starts]
        best = np.zeros(self.count)
        for scope in scopes:
            inside = push * scope[member]
            z = np.bincount(gram, inside, self.count) / np.sqrt(
                np.bincount(gram, inside**2, self.count) + 1e-9
            )
            best = np.maximum(best, z if signed else np.abs(z))
        return np.where(best >= LEAST_Z, best, 0)

    def change(self, step: Array, scopes: list[Array]) -> Array:
        """Per run of tokens, how far its share moves from the first steps to the last, or 0."""
        edges = [math.ceil(step.max() / parts) for parts in (4, 12)]
        best = np.zeros(self.count)
        for scope, edge in product(scopes, edges if step.max() > 1 else ()):
            early, late = scope & (step <= edge), scope & (step > step.max() - edge)
            if early.any() and late.any():
                best = np.maximum(best, self.difference(early, late, ALIKE_SIBLINGS))
        return best

    def difference(self, first: Array, second: Array, alike: int) -> Array:
        """Per run of tokens, how far its share differs between two sets of responses, or 0."""
        a, b = (
            np.add.reduceat(side[self._response], self._firsts, dtype=np.int32) / side.sum()
            for side in (first, second)
        )
        mean = (a + b) / 2
        error = np.sqrt(mean * (1 - mean) * alike * (1 / first.sum() + 1 / second.sum()))
        return np.where(np.abs(b - a) > LEAST_Z * error, np.abs(b - a), 0)


def _stable_order(keys: Array) -> Array:
    """Sorting numbers is much quicker than sorting their places, so each carries its place."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    return np.sort((keys << bits) | np.arange(len(keys))) & ((1 << bits) - 1)
