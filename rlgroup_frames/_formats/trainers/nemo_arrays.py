"""Read the per-token lists of a NeMo RL row, which are nearly all of its bytes.

`read_raw_arrays` is the fast path. It checks the lists' usual shape by comparing bytes, and decodes
only the log-probabilities inside the mask. It must give the same result as `decode_arrays`.
"""

import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_128_hexdigest

from rlgroup_frames._formats.nested import to_list
from rlgroup_frames._formats.tokens import canonicalize, starts_twice
from rlgroup_frames._io.records import Record

NAMES = ("token_ids", "token_loss_mask", "generation_logprobs", "prev_logprobs")
_FLOATS = msgspec.json.Decoder(list[float])
_BITS = bytes.maketrans(b"01", b"\0\1")
_MOST_DIGITS = 18
# A float can be out of range only with a positive exponent, or with more digits than this.
_LONGEST_FLOAT = 300
_POSITIVE_EXPONENT = re.compile(b"e[^-]")


class Arrays(NamedTuple):
    # Gives the token IDs between two positions, as canonical JSON.
    ids: Callable[[int, int], bytes | None]
    width: int
    starts_twice: bool | None
    # A byte for each token.
    mask: bytes
    # The log-probabilities from the mask's first 1 to its last, as numpy arrays, if logged.
    sampler: Any = None
    trainer: Any = None

    def key(self, start: int, end: int) -> str | None:
        return xxh3_128_hexdigest(ids) if (ids := self.ids(start, end)) else None


def decode_arrays(fields: Record) -> Arrays:
    """Remove the lists from `fields`. Raises TypeError or ValueError for a non-number."""
    import numpy as np

    tokens, flags, sampled, trained = (to_list(fields.pop(n, None), n) for n in NAMES)
    mask = bytes(flags) if flags and type(flags[0]) is int else bytes(map(bool, flags))

    def get_ids(start: int, end: int) -> bytes | None:
        return canonicalize(msgspec.json.encode(tokens[start:end]))

    arrays = Arrays(get_ids, len(tokens), starts_twice(tokens), mask)
    if 1 not in mask or not sampled:
        return arrays
    span = slice(mask.find(1), mask.rfind(1) + 1)
    trainer = np.array(trained[span], np.float64) if trained else None
    return arrays._replace(sampler=np.array(sampled[span], np.float64), trainer=trainer)


def read_raw_arrays(record: Record) -> Arrays | None:
    """From a record of raw JSON values. None unless it has all four lists, in the usual shape."""
    raw = [record.get(name) for name in NAMES]
    if not all(type(value) is msgspec.Raw for value in raw):
        return None
    tokens, flags, sampled, trained = map(bytes, raw)  # type: ignore[arg-type]
    comma = b", " if flags[3:5] == b", " else b","
    digits = flags[2 : -2 : 1 + len(comma)]
    expected = bytearray(b"[[%b0]]" % ((b"0" + comma) * (len(digits) - 1)))
    if b"1" not in digits or len(expected) != len(flags) or digits.translate(None, b"01"):
        return None
    expected[2 : -2 : 1 + len(comma)] = digits
    ids = (
        canonicalize(tokens[1:-1]) if tokens.startswith(b"[[") and tokens.endswith(b"]]") else None
    )
    if expected != flags or ids is None:
        return None
    mask = digits.translate(_BITS)
    first, stop = mask.find(1), mask.rfind(1) + 1
    zeros = b"[[" + (b"0.0" + comma) * first, (comma + b"0.0") * (len(mask) - stop) + b"]]"
    sampler, trainer = (
        _decode_floats(
            _strip_ends(text, *zeros) or _slice_items(text, first, stop, len(mask)), stop - first
        )
        for text in (sampled, trained)
    )
    edges = _find_edges(ids)
    if sampler is None or trainer is None or len(edges) != len(mask) + 1 or len(mask) < 2:
        return None
    if (edges[1:] - edges[:-1]).max() > _MOST_DIGITS:
        return None

    def get_ids(start: int, end: int) -> bytes | None:
        return b"[%b]" % ids[edges[start] + 1 : edges[end]] if end else None

    twice = ids[1 : edges[1]] == ids[edges[1] + 1 : edges[2]]
    return Arrays(get_ids, len(mask), twice, mask, sampler, trainer)


def _find_edges(items: bytes) -> Any:
    """The place of the byte before each item of a flat list, and of the one after the last."""
    import numpy as np

    is_edge = np.frombuffer(items, np.uint8) == ord(",")
    is_edge[0] = is_edge[-1] = True
    return is_edge.nonzero()[0]


def _strip_ends(text: bytes, before: bytes, after: bytes) -> bytes | None:
    has_both = text.startswith(before) and text.endswith(after)
    return text[len(before) : -len(after)] if has_both else None


def _slice_items(text: bytes, first: int, stop: int, width: int) -> bytes | None:
    """Items `first` up to `stop` of `[[...]]`. None unless it is flat and has `width` items.

    The other items are only counted. They can be any number, since the trainer also scores the
    prompt and the padding.
    """
    items = text[1:-1]
    if not (text.startswith(b"[[") and text.endswith(b"]]")) or items.find(b"[", 1) >= 0:
        return None
    edges = _find_edges(items)
    if len(edges) != width + 1 or (edges[1:] - edges[:-1]).max() > _LONGEST_FLOAT:
        return None
    start, end = int(edges[first]), int(edges[stop])
    margins = items[:start] + items[end:]
    if b'"' in margins or b"E" in margins or _POSITIVE_EXPONENT.search(margins):
        return None
    return items[start + 1 : end]


def _decode_floats(items: bytes | None, count: int) -> Any:
    """The items as a numpy array. None unless they are `count` numbers."""
    import numpy as np

    try:
        values = _FLOATS.decode(b"[%b]" % items) if items else []
    except msgspec.DecodeError:
        return None
    # Packing takes half the time of `np.fromiter`.
    return np.frombuffer(struct.pack(f"{count}d", *values)) if len(values) == count else None
