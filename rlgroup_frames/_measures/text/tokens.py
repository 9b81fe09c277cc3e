"""Split responses into tokens, and extend an n-gram into a phrase that can be quoted.

These tokens are words, numbers and symbols, not those of a model's tokenizer. An n-gram is given by
`start`, the positions of its occurrences, and its `size`.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from rlgroup_frames._measures.text.pushes import Array

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_NUMBER = "[0-9]+(?:[.,][0-9]+)*"
# A number, a word, or any other single character, which serves for code and for Chinese.
_TOKEN = rf"{_NUMBER}|[[\p{{L}}\p{{M}}]--[{_UNSPACED}]]+|[^ \t\r]"
ANY_NUMBER = "9"
_ENDS_SENTENCE = {".", "!", "?", "\n", "。", "！", "？"}
_LOOSE_MARKS = {",", ":", ";", "，", "：", *_ENDS_SENTENCE}
_LONGEST_PHRASE = 24
_BACK, _AHEAD = -1, 1
_ABBREVIATED = {"dr", "mr", "mrs", "ms", "prof", "e", "g", "vs", "cf"}


@dataclass(frozen=True)
class Phrase:
    # As it is most often written, with N for a number.
    text: str
    # A regular expression for Polars and DuckDB.
    pattern: str


class Tokens:
    """All tokens of all responses, end to end, as numbers."""

    def __init__(self, words: pl.Series, literals: tuple[str, ...] = ()) -> None:
        """All numbers count as one token, except the `literals`."""
        self._literals = literals
        self._words, self.n_responses = words, len(words)
        distinct, numbers = number_texts(words)
        lists = distinct.str.extract_all(_TOKEN)
        written = lists.explode(empty_as_null=False).alias("written")
        spellings = written.unique().sort()
        # Lower case would turn the Turkish İ into two characters.
        folded = spellings.str.to_lowercase().str.replace_all("i\u0307", "İ")
        folded = folded.zip_with(folded.is_in(literals), folded.str.replace("^[0-9].*", ANY_NUMBER))
        self.names: list[str] = folded.unique().sort().to_list()
        spelled = written.cast(pl.Enum(spellings)).to_physical().to_numpy()
        ids = (folded.rank("dense").to_numpy().astype(np.int64) - 1)[spelled]
        lengths = lists.list.len().to_numpy().astype(np.int64)
        self.response = np.repeat(np.arange(len(words)), lengths[numbers])
        if len(distinct) < len(words):
            # How far each text's tokens lie from those of its first copy.
            shifts = lengths.cumsum()[numbers] - lengths[numbers].cumsum()
            ids = ids[np.arange(len(self.response)) + shifts[self.response]]
        self.ids = ids

    def get_ids(self, start: Array, size: int) -> list[int]:
        return list(self.ids[start[0] : start[0] + size].tolist())

    def extend(self, start: Array, size: int, keeps: float) -> tuple[Array, int]:
        """Extend an n-gram to its whole phrase. The size is 0 if there is nothing to quote.

        The phrase stays in about the share `keeps` of the n-gram's responses.
        """
        n_responses = self._count_responses(start)
        for direction in (_BACK, _AHEAD, _BACK):
            while size < _LONGEST_PHRASE:
                token, kept = self._find_usual_neighbor(start, size, direction)
                # In a loop one response holds most occurrences, so responses are counted.
                left, now = self._count_responses(kept), self._count_responses(start)
                # A token that is nearly always there is added, even if earlier ones lost responses.
                is_rare = left < min(keeps * n_responses, (1 + keeps) / 2 * now)
                if token < 0 or is_rare or not self._can_join(token, kept, size, direction):
                    break
                start, size = kept - 1 if direction == _BACK else kept, size + 1
        while size and self.names[self.ids[start[0]]] in _LOOSE_MARKS:
            start, size = start + 1, size - 1
        while size and self.names[self.ids[start[0] + size - 1]] in _LOOSE_MARKS:
            size -= 1
        names = [self.names[token] for token in self.get_ids(start, size)]
        spans_sentences = any(
            self._is_sentence_end(token, start + n)
            for n, token in enumerate(self.get_ids(start, size))
        )
        spans_sentences |= any(
            self._is_break(*pair) for pair in pairwise(self.get_ids(start, size))
        )
        return start, 0 if spans_sentences or set(names) <= {ANY_NUMBER, *self._literals} else size

    def _count_responses(self, start: Array) -> int:
        """How many responses have these places, which are in order."""
        owners = self.response[start]
        return 1 + int(np.count_nonzero(owners[1:] != owners[:-1]))

    def _find_usual_neighbor(self, start: Array, size: int, direction: int) -> tuple[int, Array]:
        """The most common token beside an n-gram (−1 for none), and the occurrences with it."""
        beside = start - 1 if direction == _BACK else start + size
        near = beside.clip(0, len(self.ids) - 1)
        inside = (near == beside) & (self.response[near] == self.response[start])
        neighbors = np.where(inside, self.ids[near], -1)
        token = int(np.bincount(neighbors + 1).argmax()) - 1
        return token, start[neighbors == token]

    def _can_join(self, token: int, start: Array, size: int, direction: int) -> bool:
        """Whether a neighbor is in the same sentence as an n-gram, and is not a repeated word."""
        first, last = int(self.ids[start[0]]), int(self.ids[start[0] + size - 1])
        if direction == _BACK:
            edge, place, pair = first, start - 1, (token, first)
        else:
            edge, place, pair = last, start + size, (last, token)
        crosses = self._is_sentence_end(edge) or self._is_sentence_end(token, place)
        is_echo = token == edge and self.names[token].isalnum()
        return not (crosses or self._is_break(*pair) or is_echo)

    def _is_break(self, first: int, second: int) -> bool:
        """Whether a word follows a closing bracket or tag, and so begins something new."""
        return self.names[first] in "})]>" and self.names[second].isalpha()

    def _is_sentence_end(self, token: int, places: Array | None = None) -> bool:
        """Whether a token ends a sentence. A full stop in code, as in `sys.exit`, does not."""
        if self.names[token] != "." or places is None:
            return self.names[token] in _ENDS_SENTENCE - {"."}
        before, after = (
            self.names[self.ids[min(max(places[0] + n, 0), len(self.ids) - 1)]] for n in (-1, 1)
        )
        return (
            before not in _ABBREVIATED
            and f"{before}.{after}" not in self._words[int(self.response[places[0]])].lower()
        )

    def make_phrase(self, start: Array, size: int) -> Phrase:
        names = [self.names[token] for token in self.get_ids(start, size)]
        parts = [
            _NUMBER if name == ANY_NUMBER else re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", name)
            for name in names
        ]
        edges = [
            r"\b" if name.isascii() and name.isalnum() and name != ANY_NUMBER else ""
            for name in (names[0], names[-1])
        ]
        pattern = "(?i)" + edges[0] + "[ \t]*".join(parts).replace("\t", r"\t") + edges[1]
        some = self._words.gather(
            pl.Series(self.response[start]).unique(maintain_order=True).head(50)
        )
        written = some.str.extract(use_ascii_boundaries(pattern), 0).drop_nulls()
        if set(names).isdisjoint(self._literals):
            written = written.str.replace_all(_NUMBER, "N")
        else:
            written = written.str.replace_all(f"[0-9]{_NUMBER}|[2-9]", "N")
        return Phrase(str(written.mode().min() or " ".join(names)), pattern)


def number_texts(texts: pl.Series) -> tuple[pl.Series, Array]:
    """The distinct texts in their order, and each text's place among them. Null counts as empty.

    Siblings share their prompt, and tools repeat their replies, so this saves most of the reading.
    """
    texts = texts.fill_null("")
    distinct = texts.unique(maintain_order=True)
    numbers = texts.replace_strict(distinct, np.arange(len(distinct)), return_dtype=pl.Int64)
    return distinct, numbers.to_numpy()


def use_ascii_boundaries(pattern: str) -> str:
    """Give a pattern ASCII word boundaries, since Unicode ones are slow in Polars."""
    return re.sub(r"(\\\\)|\\b", lambda match: match[1] or r"(?-u:\b)", pattern)
