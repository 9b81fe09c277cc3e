"""Decides whether a check can run, and otherwise says what the log lacks and how to get it."""

from collections.abc import Mapping, Sequence

import polars as pl

from rlgroup_frames._checks.base import Skipped
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._tables.runs import count_with_value
from rlgroup_frames.schema import TABLES, TEXT_COLUMNS

NO_TURNS = (
    "no rollout with several turns",
    "Log whole conversations, or a row per turn with `turn` and `rollout_id`.",
)


def _ask_for_column(lack: str, name: str, others: str = "") -> tuple[str, str]:
    return lack, f"Log `{name}`, or map it with --column {name}=FIELD. {others}".strip()


_NO_TEXT = _ask_for_column("no text", "response", "Audit without --no-text.")
_NO_TASKS = ("no prompts or tasks", "Log `prompt` or `task_id`, or map one with --column.")
_NO_LOGPROBS = (
    "no log-probabilities from both the sampler and the trainer",
    "Log `sampler_logprobs` and `trainer_logprobs` for each token. NeMo RL writes them, unless "
    "force_on_policy_ratio is set.",
)
_LOG_CONVERSATIONS = "Log whole conversations, and audit without --no-text."
# What the log lacks and how to get it, for each column or choice of columns that a check needs.
_LACKS = {
    "reward": _ask_for_column("no rewards", "reward"),
    "logged_advantage": _ask_for_column(
        "no advantages", "logged_advantage", "TRL, NeMo RL and prime-rl write it."
    ),
    "masked": _ask_for_column(
        "no record of masked rollouts", "masked", "NeMo RL, slime and prime-rl write it."
    ),
    "response_key": _ask_for_column("no responses", "response"),
    "reference_key": _ask_for_column("no reference answers", "reference"),
    "finish_reason": _ask_for_column("no finish reasons", "finish_reason"),
    "policy_version": _ask_for_column("no policy versions", "policy_version"),
    "prediction_found": (
        "no numeric predictions",
        "verl's dumps have them if the grader returns the answer that it extracted as `pred`.",
    ),
    "logprob_error": _NO_LOGPROBS,
    "logprob_shift": _NO_LOGPROBS,
    "prompt_loss_tokens": (
        "no count of prompt tokens in the loss",
        "Log it as `prompt_loss_tokens`, because a `loss_mask` alone does not say which tokens are "
        "the prompt's. NeMo RL's and slime's dumps have it.",
    ),
    "foreign_loss_tokens": (
        "no count of tool tokens in the loss",
        "Log it as `foreign_loss_tokens`, because a `loss_mask` alone does not say which tokens a "
        "tool wrote. NeMo RL's and slime's dumps have it.",
    ),
    "position": ("no tool calls", _LOG_CONVERSATIONS),
    "is_error": ("no tool results", _LOG_CONVERSATIONS),
    "rightness": ("no answers that can be judged", "Log the responses and their references."),
    "n_turns": ("no turns", "Log the responses."),
    "double_start": (
        "no token IDs of prompts",
        "NeMo RL, slime and Agent Lightning write them. In your own log, add the flag "
        "`double_start`.",
    ),
    "group_id": ("nothing to group by", "Log a group id, task or prompt, or set --group-by."),
    "prompt_key|task_id|reference_key": _NO_TASKS,
    "prompt_key|task_id": _NO_TASKS,
    "status|response_chars|response_tokens|failure": (
        "no status or responses",
        "Log `status` or `response`.",
    ),
    "form": (
        "no final answers in a known format",
        "If the task has final answers, name their format with --answer-form.",
    ),
    "push": _NO_TEXT,
    "is_mismatched": ("no step with the text of several prompts", "Log `prompt` and `step`."),
    "outcome": _NO_TEXT,
    "role": ("no trainer metrics", "Add the trainer's metrics file or console log to the audit."),
    "n_repeats": ("no rollout ids", "Log `rollout_id`, or map it with --column."),
    "kind": ("no model calls", "Save Agent Lightning's events with the hook or `rlgroup pull`."),
    "previous_key": ("no rollout with several calls", "The check needs two calls with token IDs."),
}
_PER_ROLLOUT = ("rollouts", "grouped", "coverage")


def require(t: Tables, needs: Mapping[str, Sequence[str]]) -> None:
    """Raise `Skipped` unless some row has a value in each needed column."""
    for table, columns in needs.items():
        for choice in columns:
            if not any(_has_value(t, table, column) for column in choice.split("|")):
                raise Skipped(*_LACKS[choice])


def _has_value(t: Tables, table: str, column: str) -> bool:
    if table in _PER_ROLLOUT and column in TABLES["rollouts"].columns.keys() - TEXT_COLUMNS:
        return count_with_value(t, column) > 0
    return bool(t[table].select(pl.col(column).is_not_null().any()).collect().item())
