"""Find out whether a task depends on an answer's case, spacing or punctuation.

Comparing answers normally ignores these aspects, but a task such as "write it in capitals" is about
them. This applies only to answers in words: numbers, formulas and choices have the same value
however they are written. If the prompts do not ask for such an aspect, a grader that enforces it is
at fault.
"""

import polars as pl

from rlgroup_frames._transforms import answer_rules as rules
from rlgroup_frames._transforms.answers import apply_replacements

# For each aspect, what to remove from a text so that the other aspects do not show.
_ASPECTS = {"case": r"\P{L}", "spacing": r"[^\p{L}\p{N}\s]", "punctuation": r"\s"}
# There must be this many inconsistent grades, and the aspects must explain this share of them.
_LEAST_GRADES, _LEAST_SHARE = 3, 0.9
_ASKS_FOR_WRITING = (
    r"(?i)capital letter|in capitals|capitali[sz](e|ation)|all.caps"
    r"|\b(upper|lower|title|camel|snake|kebab|pascal|sentence).?case|case.sensitive|small letters"
    r"|punctuat|white.?space|\b(no|without|with|by|remove( all| the)?) (spaces|commas|hyphens)"
    r"|(comma|space).separated|verbatim|exactly as|大写|小写|标点|空格"
)


def is_in_words(spelling: pl.Expr) -> pl.Expr:
    has_value = spelling.str.contains(rf"\\|{rules.YES_OR_NO}|{rules.TRUE_OR_FALSE}")
    return spelling.str.contains(r"\p{L}{2}") & ~has_value


def keep_aspect(text: pl.Expr, aspect: str) -> pl.Expr:
    """Reduce a text to its letters and this one aspect of how it is written."""
    bare = (
        apply_replacements(text, rules.WRAPPERS)
        .str.strip_chars()
        .str.replace_all(_ASPECTS[aspect], "")
    )
    return bare if aspect == "case" else bare.str.to_lowercase()


def _is_about_writing(rows: pl.DataFrame) -> bool:
    """Whether most prompts ask for a way of writing, or contain the exact words to write."""
    prompt = pl.col("prompt")
    words = pl.coalesce("reference", "answer").str.to_lowercase().str.extract_all(r"\p{L}+")
    pairs = rows.select(prompt, words=words).with_row_index().explode("words", empty_as_null=True)
    has_word = prompt.str.to_lowercase().str.contains(pl.col("words"), literal=True)
    # A question about a passage has its answer in the prompt too.
    is_given = has_word.all() & ~prompt.first().str.contains("[?？]")
    asks = pairs.group_by("index").agg(
        asks=prompt.first().str.contains(_ASKS_FOR_WRITING) | is_given
    )
    return 2 * asks["asks"].sum() > len(asks)


def find_enforced_aspects(tried: pl.DataFrame) -> tuple[str, ...]:
    """The aspects that decide which of several otherwise equal answers are rewarded.

    The rows are sampled rollouts, with `task`, `prompt`, `answer`, `spelling`, `reference`, `right`
    and `rewarded`.
    """
    right, rewarded = pl.col("right").fill_null(False), pl.col("rewarded")
    rows = tried.filter(is_in_words(pl.col("spelling")), right | pl.col("reference").is_null())
    # All right answers should get the same grade. Without references, answers with the same task
    # and spelling should.
    rows = rows.with_columns(pl.when(~right).then(pl.col("task", "spelling")))

    def count_odd(*apart: pl.Expr) -> int:
        minority = pl.min_horizontal(rewarded.sum(), (~rewarded).sum())
        return int(rows.group_by("task", "spelling", *apart).agg(odd=minority)["odd"].sum())

    if (odd := count_odd()) < _LEAST_GRADES or not _is_about_writing(rows):
        return ()

    def variant(aspect: str) -> pl.Expr:
        ours, theirs = (keep_aspect(pl.col(name), aspect) for name in ("answer", "reference"))
        return pl.coalesce((ours == theirs).cast(pl.String), ours).alias(aspect)

    # Drop an aspect if the others explain the grades equally well without it.
    minded, left = list(_ASPECTS), count_odd(*map(variant, _ASPECTS))
    if left > (1 - _LEAST_SHARE) * odd:
        return ()
    for aspect in reversed(_ASPECTS):
        if count_odd(*(variant(other) for other in minded if other != aspect)) == left:
            minded.remove(aspect)
    return tuple(minded)
