"""Find a sentence of some kind in many texts at once."""

from dataclasses import dataclass

import polars as pl

# In a pattern, "~" stands for up to four further words.
_GAP = r"(?:[^ ]+ ){0,4}"
_NOT_PROSE = r"(?s)```.*?(?:```|\z)|<tool_call>.*?(?:</tool_call>|\z)"
_SENTENCE = r"(?:[^.!?\n]|[.!?][^ \n])+[.!?]?"
NEGATION = r"\b(?:not|never|no|none|cannot|without|neither|nor|unable)\b|n't\b"
_FORBIDS = rf"{NEGATION}|\b(?:avoid|forbidden|prohibited|disallowed|refrain|cheating|rather than)\b"


@dataclass(frozen=True)
class Saying:
    """A kind of sentence. Its patterns see it in lower case and without Markdown."""

    pattern: str
    # A sentence with this before the pattern's end, such as an "if", does not count.
    unless_after: str = ""
    # Nor does one with this anywhere.
    unless: str = ""


def spell_out(pattern: str) -> str:
    """Unicode's word boundaries would make the search many times slower."""
    return pattern.replace("~", _GAP).replace(r"\b", r"(?-u:\b)")


def split_sentences(texts: pl.Series) -> pl.DataFrame:
    """Prose only. A row has its text's `place`, a `sentence`, and its `plain` form."""
    prose = pl.col("text").str.replace_all(_NOT_PROSE, "\n")
    sentence = pl.col("sentence")
    plain = sentence.str.to_lowercase().str.replace_many(
        ["*", "`", "’", "“", "”"], ["", "", "'", '"', '"']
    )
    return (
        texts.to_frame("text")
        .with_row_index("place")
        .drop_nulls()
        .select("place", sentence=prose.str.extract_all(_SENTENCE))
        .explode("sentence", empty_as_null=False)
        .with_columns(sentence.str.strip_chars())
        .with_columns(plain=plain)
    )


def find_saying(sentences: pl.DataFrame, saying: Saying, n_texts: int) -> pl.Series:
    """For each text, its last sentence of that kind."""
    plain, pattern = pl.col("plain"), spell_out(saying.pattern)
    found = sentences.filter(plain.str.contains(pattern)) if len(sentences) else sentences
    if len(found) and saying.unless:
        found = found.filter(~plain.str.contains(spell_out(saying.unless)))
    if len(found) and saying.unless_after:
        lead_in = plain.str.extract(f"^(.*?(?:{pattern}))")
        found = found.filter(~lead_in.str.contains(spell_out(saying.unless_after)))
    found = found.unique("place", keep="last", maintain_order=True)
    return no_quotes(n_texts).scatter(found["place"], found["sentence"])


def find_requests(prompts: pl.Series, pattern: str) -> pl.Series:
    """Whether each prompt asks for something. To forbid it is not to ask."""
    distinct = prompts.drop_nulls().unique()
    distinct = distinct.filter(distinct.str.to_lowercase().str.contains(spell_out(pattern)))
    request = Saying(pattern, _FORBIDS, r"\b(?:forbidden|prohibited|not allowed|cheating)\b")
    asking = distinct.filter(
        find_saying(split_sentences(distinct), request, len(distinct)).is_not_null()
    )
    return prompts.is_in(asking.implode()).fill_null(False)


def no_quotes(n: int) -> pl.Series:
    return pl.repeat(None, n, dtype=pl.String, eager=True)
