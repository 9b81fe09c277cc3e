"""Token IDs as canonical JSON text, which spares building a Python integer for each."""

from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

# In valid JSON, anything but a plain integer holds one of these bytes.
_NOT_PLAIN = b'.eE"{l-'
_FEWEST_UNSAMPLED = 3


def canonical(raw: bytes) -> bytes | None:
    """`[1,2,3]` for valid JSON that is a non-empty list of integers, otherwise None.

    >>> [canonical(raw) for raw in (b"[1, -0]", b"[]", b"[1.0]", b"[true]", b"[[1]]", b'"[1]"')]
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


def token_key(tokens: Any) -> str | None:
    """The digest of a list of token IDs. None unless it is a non-empty list of integers."""
    ids = canonical(msgspec.json.encode(tokens))
    return xxh3_128_hexdigest(ids) if ids else None


def starts_twice(tokens: list[Any]) -> bool | None:
    return bool(tokens[0] == tokens[1]) if len(tokens) > 1 else None


def are_placeholders(logprobs: Any) -> bool:
    """Whether a numpy array of log-probabilities is absent, or the zeros that stand in for them."""
    return logprobs is None or not logprobs.any()


def unsampled(sampler: Any, trainer: Any) -> Any:
    """Which tokens lie in stretches that the sampler never scored. The arguments are numpy arrays.

    A very sure token also has a log-probability of 0, but then the trainer agrees.
    """
    import numpy as np

    zero = sampler == 0
    found = np.zeros(len(zero), np.bool_)
    if np.count_nonzero(zero) < _FEWEST_UNSAMPLED:
        return found
    edges = np.flatnonzero(np.diff(zero, prepend=False, append=False)).reshape(-1, 2)
    for start, end in (
        edges[edges[:, 1] - edges[:, 0] >= _FEWEST_UNSAMPLED] if not zero.all() else ()
    ):
        found[start:end] = trainer[start:end].mean() < -0.5
    return found
