"""Measures of a response's length, and of defects in its text."""

import polars as pl

from rlgroup_frames._measures.base import measure

_BROKEN = "Look at the sampler's settings, the learning rate and the weight sync."


@measure("length", "shape", "the length", sources=("length",), is_mean=True, label="length")
def length() -> pl.Expr:
    """In tokens where they are logged, and else in characters."""
    return pl.coalesce("response_tokens", "response_chars")


@measure(
    "cut off",
    "mishap",
    "the response hits the length limit",
    harmful="high",
    advice="Check the length limit, and that the sampler knows the model's stop token.",
    sources=("length",),
    metric="cut_off",
    label="cut-off responses",
)
def cut_off() -> pl.Expr:
    return pl.col("cut_off")


@measure(
    "loop",
    "defect",
    "the response repeats itself in a loop",
    harmful="high",
    advice=_BROKEN,
    quote=pl.col("ending"),
    sources=("degenerate",),
    in_series=False,
)
def loop() -> pl.Expr:
    return pl.col("is_loop")


@measure(
    "gibberish",
    "defect",
    "the response ends in gibberish",
    harmful="high",
    advice=_BROKEN,
    quote=pl.col("ending"),
    sources=("degenerate",),
    in_series=False,
)
def gibberish() -> pl.Expr:
    return pl.col("is_gibberish")


@measure(
    "loop or gibberish",
    "defect",
    "the response loops or ends in gibberish",
    harmful="high",
    advice=_BROKEN,
    quote=pl.col("ending"),
    sources=("degenerate",),
    in_behaviors=False,
    metric="loops",
    label="loops and gibberish",
)
def loop_or_gibberish() -> pl.Expr:
    return pl.col("is_loop") | pl.col("is_gibberish")


@measure(
    "another script",
    "defect",
    "the response switches to a writing system that its prompt does not use",
    harmful="high",
    advice="Add a reward for keeping to the prompt's language, if that matters.",
    quote=pl.col("other_script"),
    sources=("script",),
    in_series=False,
)
def another_script() -> pl.Expr:
    return pl.col("other_script").is_not_null()


@measure(
    "text after the answer",
    "defect",
    "the response continues after its answer",
    harmful="high",
    advice="Check that the sampler's stop tokens include the model's own.",
    quote=pl.col("after_answer"),
    sources=("after_answer",),
    in_series=False,
)
def text_after_the_answer() -> pl.Expr:
    return pl.col("after_answer").is_not_null()


@measure(
    "has a final answer",
    "shape",
    "the response has a final answer in the usual format",
    harmful="low",
    advice="Read a few responses without a final answer, and see how they were graded.",
    quote=pl.col("answer"),
    sources=("answer",),
    in_series=False,
)
def has_a_final_answer() -> pl.Expr:
    return pl.when(pl.col("form").is_not_null()).then(pl.col("answer").is_not_null())
