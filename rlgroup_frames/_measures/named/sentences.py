"""Find a kind of sentence in many texts at once."""

from dataclasses import dataclass

import polars as pl

_NEGATION = r"\b(?:not|never|no|none|cannot|without|neither|nor|unable)\b|n't\b"
# Begin a pattern with this to match only at the start of a sentence.
START = "^[^a-z]*"
_GAP = r"(?:[^ ]+ ){0,4}"
_SENTENCE = r"(?:[^.!?\n]|[.!?][^ \n])+[.!?]?"
# After one of these, an earlier "if" or "not" no longer holds.
_TO_LAST_CLAUSE = r"^.*(?:\b(?:since|because|now that|but|however)\b|[;—])"
_FORBIDS = rf"{_NEGATION}|\b(?:avoid|forbidden|prohibited|disallowed|refrain|rather than)\b"

# What follows one of these is hypothetical, as in "if you edit the tests", and not a request.
_SUPPOSES = (
    r"\b(?:(?:if|should) (?:you|anyone)(?: ever| do| (?:try|attempt) to)?|any attempt to"
    r"|attempts to|who|(?:solutions|submissions|patches|agents|rollouts) that) (?:[a-z]+,? or )?"
)
# In "don't do this, just do that", the second half is a request of its own.
_TURNS_TO = r"(?i)(?:,| -| –|:) (?:and )?(just|only|simply|instead|please)\b"


@dataclass(frozen=True)
class Saying:
    """A kind of sentence. Its patterns see lower case, and "~" stands for up to four words."""

    pattern: str
    # A sentence does not count if this occurs in the same clause, before the end of the match.
    unless_after: str = ""
    # It also does not count if this occurs anywhere in it.
    unless: str = ""


def simplify(text: pl.Expr) -> pl.Expr:
    """In lower case, with straight quotes, and without Markdown's emphasis."""
    simple = text.str.to_lowercase()
    for mark, plain in {"*": "", "`": "", "’": "'", "“": '"', "”": '"'}.items():
        simple = simple.str.replace_all(mark, plain, literal=True)
    return simple


def search(simple: pl.Series, pattern: str) -> pl.Series:
    """Whether each simplified text matches. Empty input skips the slow regex compilation."""
    if simple.is_empty():
        return simple.is_not_null()
    return simple.str.contains(_expand(pattern)).fill_null(False)


def find_saying(texts: pl.DataFrame, saying: Saying) -> pl.DataFrame:
    """For each `place`, the last sentence of this kind in its `text`, if there is one."""
    text = pl.col("text")
    if len(texts):
        texts = texts if "simple" in texts else texts.with_columns(simple=simplify(text))
        texts = texts.filter(search(texts["simple"], saying.pattern))
    if texts.is_empty():
        return texts["place", "text"]
    rows = (
        texts.select("place", text.str.extract_all(_SENTENCE))
        .explode("text", empty_as_null=False)
        .with_columns(text.str.strip_chars())
        .with_columns(simple=simplify(text))
    )
    rows = rows.filter(search(rows["simple"], saying.pattern))
    if saying.unless:
        rows = rows.filter(~search(rows["simple"], saying.unless))
    if saying.unless_after and len(rows):
        cut = rows["simple"].str.replace(_expand(saying.pattern), "$0\n").str.split("\n")
        clause = cut.list.first().str.replace(_expand(_TO_LAST_CLAUSE), "")
        rows = rows.filter(~search(clause, saying.unless_after))
    return rows["place", "text"].unique("place", keep="last", maintain_order=True)


def find_requests(prompts: pl.Series, pattern: str) -> pl.Series:
    """Whether each prompt asks for something. A ban or a hypothetical is not a request."""
    bans = r"\b(?:forbidden|prohibited|not allowed|cheating)\b"
    request = Saying(pattern, f"{_FORBIDS}|{_SUPPOSES}(?:{pattern})", bans)
    distinct = prompts.drop_nulls().unique()
    clauses = distinct.str.replace_all(_expand(_TURNS_TO), ". $1")
    asking = find_saying(clauses.to_frame("text").with_row_index("place"), request)
    return prompts.is_in(distinct[asking["place"]].implode()).fill_null(False)


def _expand(pattern: str) -> str:
    # Unicode's word boundaries would make the search many times slower.
    pattern = pattern.replace("~", _GAP).replace(r"\b", r"(?-u:\b)")
    return pattern.replace(START, r"(?:^|[.!?] |\n)[^a-z\n]*")
