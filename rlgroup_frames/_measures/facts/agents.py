"""Measures of an agent's turns and tool calls."""

import polars as pl

from rlgroup_frames._measures.base import measure

_SEE_ERRORS = "Read the errors in the `tools` table. Is the call or the environment at fault?"


@measure("turns", "shape", "the number of turns", sources=("turns",), is_mean=True, label="turns")
def turns() -> pl.Expr:
    return pl.col("n_turns")


@measure(
    "tool use",
    "shape",
    "the policy calls a tool",
    sources=("calls",),
    metric="tool_use",
    label="tool use",
)
def tool_use() -> pl.Expr:
    was_read = pl.col("is_loop").is_not_null() | pl.col("n_calls").is_not_null()
    return pl.when(was_read).then(pl.col("n_calls").is_not_null())


@measure(
    "tool error",
    "mishap",
    "a tool returns an error",
    harmful="high",
    advice=_SEE_ERRORS,
    sources=("tool_errors",),
    in_series=False,
)
def tool_error() -> pl.Expr:
    return pl.col("n_errors").fill_null(0) > 0


@measure(
    "tool_errors",
    "mishap",
    "a tool returns an error",
    harmful="high",
    advice=_SEE_ERRORS,
    sources=("tool_errors",),
    among="rollouts that call a tool",
    in_behaviors=False,
    label="rollouts with a tool error",
)
def tool_error_among_callers() -> pl.Expr:
    return pl.col("n_errors") > 0


@measure(
    "repeated call",
    "shape",  # running the tests again is good practice
    "the policy repeats a tool call",
    harmful="high",
    advice="Read what the tool returned the first time.",
    sources=("calls",),
    in_series=False,
)
def repeated_call() -> pl.Expr:
    return pl.col("n_repeated").fill_null(0) > 0


@measure(
    "turn with no call or answer",
    "mishap",
    "a turn has no tool call and no answer",
    harmful="high",
    advice="Mask or penalize rollouts with such turns.",
    sources=("calls",),
    in_series=False,
)
def idle_turn() -> pl.Expr:
    """The last turn also counts, if the data source expects a final answer and it has none."""
    ends_idle = (
        pl.col("form").is_not_null()
        & pl.col("answer").is_null()
        & ~pl.col("cut_off").fill_null(False)
        & (pl.col("last_call").fill_null(0) < pl.col("n_turns"))
    )
    return pl.when("run_has_calls").then(pl.col("had_idle_turn").fill_null(False) | ends_idle)
