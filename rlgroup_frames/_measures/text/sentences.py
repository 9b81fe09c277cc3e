"""Split responses into sentences, and sentences into hashed words.

`Tokens` keeps every spelling, so that a phrase can be searched for again. `Sentences` keeps none
and works on bytes, so it reads several times as much text for the same cost.
"""

import numpy as np
import polars as pl

from rlgroup_frames._measures.text.pushes import Array

_BITS = 18
N_WORDS = 1 << _BITS
# Only a word's first bytes count, so that "insight" and "insightful" are one word.
_STEM = 7
_STEM_MASKS = np.array([(1 << 8 * n) - 1 for n in range(_STEM + 1)], np.uint64)
# Multiplying by this hashes a number into its highest bits (Fibonacci hashing).
MIXER = np.uint64(0x9E3779B97F4A7C15)
# Letters become lower case, digits and other scripts stay, and a full stop becomes 1.
_FOLDED = bytes(
    ord(chr(byte).lower()) if byte < 128 and chr(byte).isalnum() else
    byte if byte >= 128 else chr(byte) in ".!?\n"
    for byte in range(256)
)  # fmt: skip
# A character whose first byte is this or higher, such as a Chinese one, is a word by itself.
_WIDE = 0xE2
_DOT = ord(".")


class Sentences:
    """All words of all responses, end to end, and the sentence and response that each is in."""

    def __init__(self, texts: pl.Series) -> None:
        lines = texts.fill_null("").str.replace_all("。", "。\n", literal=True) + "\n"
        self._text = b"\n" + lines.str.join("").cast(pl.Binary).item() + bytes(8)
        text = np.frombuffer(self._text, np.uint8)
        folded = np.frombuffer(self._text.translate(_FOLDED), np.uint8).copy()
        stops = np.flatnonzero(folded == 1)
        self._edges = stops[_is_sentence_end(text, stops)]
        # "e.g" and "sys.exit" are one word each.
        folded[stops[(text[stops] == _DOT) & (folded[stops + 1] > 1)]] = _DOT
        starts, self.words = _find_words(folded)
        # For each sentence: how many words it has, and its response.
        self.sizes = np.diff(np.searchsorted(starts, self._edges))
        ends = lines.str.len_bytes().to_numpy().cumsum()
        self.response = np.searchsorted(ends, self._edges[1:])
        # For each word: its sentence.
        self.sentence = np.repeat(np.arange(len(self.sizes)), self.sizes)
        # For each response: how many words it has.
        self.lengths = np.bincount(self.response, self.sizes, len(texts)).astype(np.intp)

    def quote(self, sentence: int) -> str:
        start, end = self._edges[sentence : sentence + 2] + 1
        return " ".join(self._text[start:end].decode().split())


def _find_words(folded: Array) -> tuple[Array, Array]:
    """Where each word starts, and its hash."""
    is_letter, is_wide = folded > 1, folded[1:] >= _WIDE
    starts = np.flatnonzero((is_letter[1:] > is_letter[:-1]) | is_wide) + 1
    ends = np.flatnonzero(is_letter[:-1] & (~is_letter[1:] | is_wide)) + 1
    # The eight bytes from each place on, as one number.
    eights = np.ndarray(len(folded) - 7, "<u8", folded, strides=(1,))
    stems = eights[starts] & _STEM_MASKS[np.minimum(ends - starts, _STEM)]
    return starts, shrink(stems * MIXER)


def shrink(mixed: Array) -> Array:
    """Reduce numbers that were multiplied by `MIXER` to hashes below `N_WORDS`."""
    return (mixed >> np.uint64(64 - _BITS)).view(np.int64)


def _is_sentence_end(text: Array, stops: Array) -> Array:
    """Which stops end a sentence: line breaks, and full stops before a space.

    Abbreviations do not, as in "e.g. a" or "al. (2020)".
    """
    goes_on = np.isin(text[stops + 2], list(b"(0123456789")) | (text[stops - 2] == _DOT)
    return (text[stops] == ord("\n")) | ((text[stops + 1] == ord(" ")) & ~goes_on)
