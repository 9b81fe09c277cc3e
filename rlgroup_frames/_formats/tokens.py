"""Helpers for token IDs and log-probabilities. IDs stay JSON text, since decoding is slow."""

from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

# In valid JSON, anything but a plain integer holds one of these bytes.
_NOT_PLAIN = b'.eE"{l-'
_FEWEST_UNSAMPLED = 3


def canonicalize(raw: bytes) -> bytes | None:
    """`[1,2,3]` for valid JSON that is a non-empty list of integers, otherwise None.

    >>> [canonicalize(raw) for raw in (b"[1, -0]", b"[]", b"[1.0]", b"[true]", b"[[1]]", b'"[1]"')]
    [b'[1,0]', None, None, None, None, None]
    """
    if not raw.startswith(b"[") or raw.find(b"[", 1) >= 0:
        return None
    for byte in _NOT_PLAIN:
        if byte in raw:
            try:
                return msgspec.json.encode(msgspec.json.decode(raw, type=list[int]))
            except msgspec.DecodeError:
                return None
    if 32 in raw or 10 in raw or 9 in raw or 13 in raw:
        raw = raw.translate(None, b" \n\t\r")
    return raw if len(raw) > 2 else None


def hash_tokens(tokens: Any) -> str | None:
    """The digest of a list of token IDs. None unless it is a non-empty list of integers."""
    ids = canonicalize(msgspec.json.encode(tokens))
    return xxh3_128_hexdigest(ids) if ids else None


def starts_twice(tokens: list[Any]) -> bool | None:
    return bool(tokens[0] == tokens[1]) if len(tokens) > 1 else None


def are_placeholders(logprobs: Any) -> bool:
    """Whether a numpy array of log-probabilities is missing or all zeros."""
    return logprobs is None or not logprobs.any()


def find_unsampled(sampler: Any, trainer: Any) -> Any:
    """Mark the runs of tokens that the sampler never scored. The arguments are numpy arrays.

    Such tokens have a sampler log-probability of 0. So does a near-certain token, but there the
    trainer's is close to 0 too.
    """
    import numpy as np

    zero = sampler == 0
    found = np.zeros(len(zero), np.bool_)
    if np.count_nonzero(zero) < _FEWEST_UNSAMPLED or zero.all():
        return found
    edges = np.flatnonzero(np.diff(zero, prepend=False, append=False)).reshape(-1, 2)
    for start, end in edges[edges[:, 1] - edges[:, 0] >= _FEWEST_UNSAMPLED]:
        found[start:end] = trainer[start:end].mean() < -0.5
    return found
