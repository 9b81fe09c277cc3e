"""The per-token lists of prime-rl's traces, and of the trainer's annotations to them."""

from itertools import accumulate
from typing import Any

import msgspec

from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.token_lists import MISSING, TokenLists, as_ids, as_logprobs, as_mask
from rlgroup_frames._formats.tokens import are_placeholders


def read_trace(nodes: list[Any], tokens: list[list[Any]], cut: int) -> TokenLists | None:
    """Concatenate the nodes from `cut` on. A node has log-probabilities only inside its mask."""
    import numpy as np

    # Where each node starts. The prompt's nodes have negative positions.
    starts = list(accumulate(map(len, tokens), initial=-sum(map(len, tokens[:cut]))))
    if not starts[-1]:
        return None
    in_loss, sides = np.zeros(starts[-1], np.bool_), np.full((2, starts[-1]), MISSING)
    is_unpaired, surplus = False, 0
    for node, start, stop in zip(nodes[cut:], starts[cut:], starts[cut + 1 :], strict=False):
        if (mask := as_mask(at(node, "mask"))) is None or len(mask) != stop - start:
            continue
        in_loss[start:stop] = mask
        for side, name in zip(sides, ("logprobs", "trainer_logprobs"), strict=True):
            if (values := as_logprobs(at(node, name))) is None:
                continue
            if len(values) == np.count_nonzero(mask):
                side[start:stop][mask] = values
            else:
                is_unpaired = True
                excess = len(values) - int(np.count_nonzero(mask))
                surplus += -excess if name == "logprobs" else excess
    sampler, trainer = (None if are_placeholders(s[s != MISSING]) else s for s in sides)
    ids = as_ids([token for own in tokens[cut:] for token in own])
    branches = [[(starts[n], len(tokens[n])) for n in path] for path in _list_branches(nodes)]
    return TokenLists(
        in_loss,
        sampler,
        trainer,
        token_ids=msgspec.json.encode(ids) if ids else None,
        is_unpaired=is_unpaired,
        surplus=surplus if is_unpaired else None,
        branches=msgspec.json.encode(branches),
    )


def _list_branches(nodes: list[Any]) -> list[list[int]]:
    """The nodes from the root to each leaf. A node comes after its parent."""
    logged = (at(node, "parent") for node in nodes)
    parents = [p if type(p) is int and 0 <= p < n else None for n, p in enumerate(logged)]
    branches = []
    for leaf in sorted(set(range(len(nodes))) - set(parents)):
        path = [leaf]
        while (parent := parents[path[-1]]) is not None:
            path.append(parent)
        branches.append(path[::-1])
    return branches


def read_branch(branch: Any) -> TokenLists | None:
    """The trainer's log-probabilities along one branch, from its root."""
    index, trainer = at(branch, "index"), as_logprobs(at(branch, "trainer_logprobs"))
    if type(index) is not int or trainer is None or are_placeholders(trainer[trainer != MISSING]):
        return None
    return TokenLists(trainer != MISSING, trainer=trainer, branches=b"%d" % index)
