"""Find a kind of sentence in many texts at once."""

from dataclasses import dataclass

import polars as pl

NEGATION = r"\b(?:not|never|no|none|cannot|without|neither|nor|unable)\b|n't\b"
# A pattern may begin with this, to hold only at the start of a sentence.
START = "^[^a-z]*"
_GAP = r"(?:[^ ]+ ){0,4}"
_SENTENCE = r"(?:[^.!?\n]|[.!?][^ \n])+[.!?]?"
# After one of these, an earlier "if" or "not" no longer holds.
_TO_LAST_CLAUSE = r"^.*(?:\b(?:since|because|now that|but|however)\b|[;—])"
_FORBIDS = rf"{NEGATION}|\b(?:avoid|forbidden|prohibited|disallowed|refrain|rather than)\b"


@dataclass(frozen=True)
class Saying:
    """A kind of sentence. Its patterns see lower case, and "~" stands for up to four words."""

    pattern: str
    # A sentence does not count if the same clause has this before the pattern ends.
    unless_after: str = ""
    # Nor if it has this anywhere.
    unless: str = ""


def simplify(texts: pl.Series) -> pl.Series:
    """In lower case, with straight quotes, and without Markdown's emphasis."""
    return texts.str.to_lowercase().str.replace_many(list("*`’“”"), ["", "", "'", '"', '"'])


def search(simple: pl.Series, pattern: str) -> pl.Series:
    """A pattern is dear to compile, so that is spared where there is no text."""
    if not simple.count():
        return simple.is_not_null()
    return simple.str.contains(_spell_out(pattern)).fill_null(False)


def may_say(simple: pl.Series, saying: Saying) -> pl.Series:
    """A quick test of whole texts, which spares most of them being split into sentences."""
    return search(simple, saying.pattern)


def find_saying(texts: pl.Series, saying: Saying) -> pl.Series:
    """For each text, its last sentence of that kind."""
    quotes = no_quotes(len(texts))
    if not texts.count():
        return quotes
    rows = (
        texts.str.extract_all(_SENTENCE)
        .to_frame("sentence")
        .with_row_index("place")
        .explode("sentence", empty_as_null=False)
        .drop_nulls()
    )
    rows = rows.with_columns(simple=simplify(rows["sentence"]).str.strip_chars())
    rows = rows.filter(search(rows["simple"], saying.pattern))
    if saying.unless:
        rows = rows.filter(~search(rows["simple"], saying.unless))
    if saying.unless_after and len(rows):
        cut = rows["simple"].str.replace(_spell_out(saying.pattern), "$0\n").str.split("\n")
        clause = cut.list.first().str.replace(_spell_out(_TO_LAST_CLAUSE), "")
        rows = rows.filter(~search(clause, saying.unless_after))
    rows = rows.unique("place", keep="last", maintain_order=True)
    return quotes.scatter(rows["place"], rows["sentence"].str.strip_chars())


def find_requests(prompts: pl.Series, pattern: str) -> pl.Series:
    """Whether each prompt asks for something. To forbid it is not to ask."""
    request = Saying(pattern, _FORBIDS, r"\b(?:forbidden|prohibited|not allowed|cheating)\b")
    distinct = prompts.drop_nulls().unique()
    distinct = distinct.filter(may_say(simplify(distinct), request))
    asking = distinct.filter(find_saying(distinct, request).is_not_null())
    return prompts.is_in(asking.implode()).fill_null(False)


def no_quotes(n: int) -> pl.Series:
    return pl.repeat(None, n, dtype=pl.String, eager=True)


def _spell_out(pattern: str) -> str:
    # Unicode's word boundaries would make the search many times slower.
    pattern = pattern.replace("~", _GAP).replace(r"\b", r"(?-u:\b)")
    return pattern.replace(START, r"(?:^|[.!?] |\n)[^a-z\n]*")
