"""Extract a response's final answer, and compare it with the reference."""

import re

import polars as pl

from rlgroup_frames._errors import make_unknown_error
from rlgroup_frames._transforms import answer_rules as rules
from rlgroup_frames._transforms.frames import Frame, optional
from rlgroup_frames._transforms.inputs import check_frame, put_back, set_aside

FORM_NAMES = ["auto", *rules.FORMS]


def answers(rollouts: Frame, form: str = "auto") -> pl.LazyFrame:
    """Extract each response's final answer, and compare it with the reference.

    Args:
        rollouts: A row per rollout, with `response` and, if there is one, `reference`.
        form: The answer's format: `boxed`, `tags`, `hashes` (after `####`), `phrase` (after
            "the answer is"), `choice`, `last_number` or `whole` (a short response). `auto` tries
            `boxed`, `tags`, `hashes`, `phrase` and `whole`, in that order.

    Returns:
        The same rows, in order, plus `answer` and `matches_reference`. The latter is true if answer
        and reference differ at most in case, spacing, LaTeX wrappers or how a number is written. It
        is false for another number or choice, an empty answer, or several candidates. Otherwise it
        is null, since the two may still mean the same.

    Raises:
        RlgroupError: There is no `response` column, or no such form.

    >>> rollouts = pl.DataFrame({"response": ["#### 0.5", "#### 3", "half"], "reference": "1/2"})
    >>> answers(rollouts).collect()["matches_reference"].to_list()
    [True, False, None]
    """
    if form not in FORM_NAMES:
        raise make_unknown_error("answer form", form, FORM_NAMES)
    frame = check_frame(rollouts, ["response"], ["reference"])
    response, reference = optional(frame, {"response": pl.String, "reference": pl.String})
    found = set_aside(frame, reference, answer=extract_answer(strip_padding(response), form))
    return put_back(compare_answers(found), "answer", "matches_reference")


def strip_padding(response: pl.Expr) -> pl.Expr:
    """Strip surrounding whitespace, and end-of-text tokens."""
    stripped = response.str.strip_chars(" \t\r\n")
    # Replacing copies the text, so skip texts that cannot end in a special token.
    with_token = pl.when(stripped.str.ends_with(">")).then(stripped)
    return pl.coalesce(with_token.str.replace(rules.TRAILING, ""), stripped)


def extract_answer(response: pl.Expr, form: str) -> pl.Expr:
    """The answer in a response without padding. Null if it has none in this format."""
    if form == "auto":
        return pl.coalesce(extract_answer(response, name) for name in rules.AUTO)
    rule = rules.FORMS[form]
    last = response.str.extract_all(rule.find).list.last()
    return last.str.replace_all(rule.trim, "").str.strip_chars(" \t\r\n")


def normalize_spelling(text: pl.Expr) -> pl.Expr:
    """Give the same spelling to answers that differ only in how they are written."""
    return apply_replacements(text, rules.SPELLING).str.to_lowercase()


def apply_replacements(text: pl.Expr, replacements: list[tuple[str, str]]) -> pl.Expr:
    for pattern, replacement in replacements:
        groups = re.sub(r"\\(\d)", r"${\1}", replacement).replace("\\\\", "\\")
        text = text.str.replace_all(pattern, groups)
    return text


def compare_answers(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Compare `answer` with `reference`: add `spelling`, `matches_reference` and `mismatch`."""
    ours, theirs = pl.col("spelling"), pl.col("expected")
    rows = rows.with_columns(
        spelling=normalize_spelling(pl.col("answer")),
        expected=normalize_spelling(pl.col("reference")),
    )
    rows = rows.with_columns(_as_choice(ours, theirs), _as_choice(theirs, ours))
    rows = rows.with_columns(_without_thousands(ours), _without_thousands(theirs))
    rows = rows.with_columns(
        ours=ours.str.extract_groups(rules.VALUE), theirs=theirs.str.extract_groups(rules.VALUE)
    ).with_columns(a=_value(pl.col("ours")), b=_value(pl.col("theirs")))
    a, b = pl.col("a"), pl.col("b")

    def both(pattern: str) -> pl.Expr:
        return ours.str.contains(pattern) & theirs.str.contains(pattern)

    def near(first: pl.Expr, second: pl.Expr, share: float) -> pl.Expr:
        return (first - second).abs() <= share * pl.max_horizontal(first.abs(), second.abs())

    same_unit = pl.col("ours").struct[2] == pl.col("theirs").struct[2]
    # A float cannot tell very long integers apart.
    equal = same_unit & near(a, b, 1e-12) & (~both(rules.INTEGER) | ((a == b) & (a.abs() < 1e15)))
    rescaled = ~same_unit & (near(a * 100, b, rules.ROUNDING) | near(a, b * 100, rules.ROUNDING))
    rounded = near(a, b, rules.ROUNDING) | _rounds_to(a, b, theirs) | _rounds_to(b, a, ours)
    differs = (a - b).is_not_null() & (both(rules.INTEGER) | ~(rounded | rescaled))
    choices = both(rules.LETTER) | both(rules.YES_OR_NO) | both(rules.TRUE_OR_FALSE)
    single = b.is_not_null() | theirs.str.contains(rules.LETTER)
    names_it = ours.str.replace_all("[;/]", ",").str.split(",").list.contains(theirs)
    listed = ours.str.contains(rules.CANDIDATES) & a.is_null() & (single | names_it)
    decimal_comma = ours.str.contains(rules.DECIMAL_COMMA) & ~theirs.str.contains(rules.INTEGER)
    is_alternative = theirs.str.contains(rules.ALTERNATIVES) & theirs.str.split("/").list.contains(
        ours
    )
    is_dotted = ours.str.contains(rules.DOTTED_THOUSANDS) & (
        ours.str.replace_all(r"\.", "") == theirs
    )
    known = ~theirs.str.contains(rules.NO_REFERENCE)
    is_match = known & ((ours == theirs) | equal.fill_null(False))
    mismatch = (
        pl.when(known.not_().fill_null(True) | is_match | is_alternative | is_dotted).then(None)
        .when(pl.col("answer") == "").then(pl.lit("empty"))
        .when(differs).then(pl.lit("another number"))
        .when(choices).then(pl.lit("another choice"))
        .when(listed & ~decimal_comma).then(pl.lit("several candidates"))
    )  # fmt: skip
    verdict = pl.when(is_match).then(True).when(pl.col("mismatch").is_not_null()).then(False)
    return rows.with_columns(mismatch=mismatch).with_columns(matches_reference=verdict)


def _as_choice(text: pl.Expr, other: pl.Expr) -> pl.Expr:
    """Read "B. Rome" as the choice B, but only if the other side is a bare letter."""
    return (
        pl.when(other.str.contains(rules.LETTER)).then(text.str.replace("§.*", "")).otherwise(text)
    )


def _without_thousands(text: pl.Expr) -> pl.Expr:
    return (
        pl.when(text.str.contains(rules.THOUSANDS))
        .then(text.str.replace_all("[,~]", ""))
        .otherwise(text)
    )


def _value(parts: pl.Expr) -> pl.Expr:
    above, below = (parts.struct[n].cast(pl.Float64, strict=False) for n in (0, 1))
    value = above / below.fill_null(1.0)
    return pl.when(value.is_finite()).then(value)


def _rounds_to(exact: pl.Expr, rounded: pl.Expr, spelling: pl.Expr) -> pl.Expr:
    """Whether `rounded` is `exact`, truncated or rounded to the decimals in `spelling`."""
    decimals = spelling.str.extract(r"\.([0-9]+)%?$").str.len_bytes().cast(pl.Float64)
    return ((exact - rounded).abs() < 0.999 * pl.lit(10.0).pow(-decimals)).fill_null(False)
