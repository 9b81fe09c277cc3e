"""Why a check cannot run: what the log lacks, and how to get it."""

from collections.abc import Mapping, Sequence

import polars as pl

from rlgroup_frames._checks.base import Skipped
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._tables.runs import how_many_have
from rlgroup_frames.schema import TABLES, TEXT_COLUMNS


def _loggable(lack: str, name: str, others: str = "") -> tuple[str, str]:
    return lack, f"Log `{name}`, or map it with --column {name}=FIELD. {others}".strip()


_NO_TEXT = _loggable("no text", "response", "Audit without --no-text.")
_NO_AUTHORS = "no record of who wrote the tokens in the loss"
# By the column, or the choice of columns, that a check needs.
_LACKS = {
    "reward": _loggable("no rewards", "reward"),
    "logged_advantage": _loggable(
        "no advantages", "logged_advantage", "TRL, NeMo RL and prime-rl write it."
    ),
    "masked": _loggable("no sample mask", "masked", "NeMo RL, slime and prime-rl write one."),
    "response_key": _loggable("no responses", "response"),
    "reference_key": _loggable("no reference answers", "reference"),
    "finish_reason": _loggable("no finish reasons", "finish_reason"),
    "policy_version": _loggable("no policy versions", "policy_version"),
    "prediction_found": _loggable(
        "no numeric predictions", "prediction_found", "verl's scorers return `pred`."
    ),
    "logprob_error": _loggable(
        "no log-probabilities from both sides",
        "logprob_error",
        "NeMo RL writes them, but only zeros under force_on_policy_ratio.",
    ),
    "prompt_loss_tokens": (
        _NO_AUTHORS,
        "A `loss_mask` alone does not say which tokens are the prompt's. Log their number in the "
        "loss as `prompt_loss_tokens`. NeMo RL's and slime's own dumps give it.",
    ),
    "foreign_loss_tokens": (
        _NO_AUTHORS,
        "A `loss_mask` alone does not say which tokens a tool wrote. Log their number in the loss "
        "as `foreign_loss_tokens`. NeMo RL's and slime's own dumps give it.",
    ),
    "position": ("no tool calls", "Log whole conversations, and audit without --no-text."),
    "is_error": ("no tool results", "Log whole conversations, and audit without --no-text."),
    "rightness": ("no answers that can be judged", "Log the responses and their references."),
    "n_turns": ("no turns", "Log the responses."),
    "double_start": _loggable(
        "no token IDs", "double_start", "NeMo RL, slime and Agent Lightning write them."
    ),
    "group_id": ("nothing to group by", "Log a group id, task or prompt, or set --group-by."),
    "prompt_key|task_id|reference_key": (
        "no prompts or tasks",
        "Log `prompt` or `task_id`, or map one with --column.",
    ),
    "status|response_chars|response_tokens|failure": (
        "no status or responses",
        "Log `status` or `response`.",
    ),
    "form": (
        "no answers in a known form",
        "Name one with --answer-form, if the task has final answers.",
    ),
    "push": _NO_TEXT,
    "is_mismatched": ("no step with several prompts in words", "Log the prompts and the step."),
    "outcome": _NO_TEXT,
    "role": ("no curves from the trainer", "Name its metrics file or console log beside the logs."),
    "n_repeats": ("no rollout ids", "Log `rollout_id`, or map it with --column."),
    "kind": ("no model calls", "Save Agent Lightning's events with the hook or `pull`."),
    "previous_key": ("no rollout with several calls", "It takes two calls with token IDs."),
}
_PER_ROLLOUT = ("rollouts", "grouped", "coverage")


def require(t: Tables, needs: Mapping[str, Sequence[str]]) -> None:
    """Raise `Skipped` unless some row has a value in each needed column."""
    for table, columns in needs.items():
        for choice in columns:
            if not any(_has(t, table, column) for column in choice.split("|")):
                raise Skipped(
                    *_LACKS.get(choice, (f"no `{choice}`", f"`{table}` has no such value."))
                )


def _has(t: Tables, table: str, column: str) -> bool:
    if table in _PER_ROLLOUT and column in TABLES["rollouts"].columns.keys() - TEXT_COLUMNS:
        return how_many_have(t, column) > 0
    return bool(t[table].select(pl.col(column).is_not_null().any()).collect().item())
