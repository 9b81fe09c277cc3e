"""The tables of a run: each column's type and meaning. `docs/tables.md` is generated from this."""

from dataclasses import dataclass

import polars as pl

__all__ = ["TABLES", "Table"]


@dataclass(frozen=True)
class Table:
    """What a row is, and each column's type and meaning."""

    row: str
    columns: dict[str, tuple[pl.DataType, str]]

    @property
    def schema(self) -> pl.Schema:
        return pl.Schema({name: dtype for name, (dtype, _) in self.columns.items()})


_TEXT, _INT, _FLOAT, _BOOL = pl.String(), pl.Int64(), pl.Float64(), pl.Boolean()

_STEP = {
    "run_id": (_TEXT, "The run: a logged run id, or else the name of its folder or file."),
    "split": (_TEXT, "`train`, `validation`, or null where the log does not say."),
    "step": (_INT, "The training step."),
}
_SOURCE = {
    "source_file": (_TEXT, "The log file."),
    "source_line": (_INT, "Its one-based line, or the row in a binary file."),
}
_ROLLOUT = {
    **_STEP,
    "group_id": (_TEXT, "The group within its step. A logged id appears unchanged."),
    "rollout_id": (_TEXT, "The logged id, or else the file and line, as in `3.jsonl#L17`."),
}
_REWARD = {
    "reward": (_FLOAT, "The total reward. Missing is null, and NaN stays NaN."),
    "logged_advantage": (_FLOAT, "The advantage that the trainer wrote."),
}
_STATISTICS = {
    "n_rollouts": (_INT, "Rollouts."),
    "n_scored": (_INT, "Rollouts with a finite reward. The statistics cover these."),
    "reward_mean": (_FLOAT, "Mean reward."),
    "reward_std": (_FLOAT, "Sample standard deviation."),
    "reward_min": (_FLOAT, "Lowest reward."),
    "reward_max": (_FLOAT, "Highest reward."),
}
_REQUEST = {
    "run_id": _STEP["run_id"],
    "rollout_id": (_TEXT, "The rollout that made the call."),
    "attempt_id": (_TEXT, "Its attempt."),
    "seq": (_INT, "Zero-based position among all events of the attempt."),
    "prompt_key": (_TEXT, "Digest of the prompt's token IDs. Null unless they are valid."),
    "status": (_TEXT, "`ok`, `error`, or null where the log does not say."),
    "http_status": (_INT, "The model server's answer."),
    "finish_reason": (_TEXT, "Why generation stopped."),
    "prompt_tokens": (_INT, "Number of prompt token IDs."),
    "response_tokens": (_INT, "Number of response token IDs."),
    "response": (_TEXT, "The response text."),
    **_SOURCE,
}

TABLES = {
    "rollouts": Table(
        "One sampled episode",
        {
            **_ROLLOUT,
            "task_id": (_TEXT, "The dataset item, where the log names it."),
            "prompt_key": (_TEXT, "Digest of the prompt's tokens, or else of its text."),
            "prompt": (_TEXT, "The prompt. Several messages appear under `[role]` lines."),
            "response": (_TEXT, "Everything after the prompt."),
            **_REWARD,
            "status": (_TEXT, "`ok`, `error`, or null where the log does not say."),
            "finish_reason": (_TEXT, "Why generation stopped. `length` means truncated."),
            **_SOURCE,
            "logged_group_id": (_TEXT, "The log's own group id, whatever the grouping."),
            "data_source": (_TEXT, "The dataset or environment."),
            "reference": (_TEXT, "The reference answer."),
            "reference_key": (_TEXT, "Digest of the reference answer."),
            "response_key": (_TEXT, "Digest of the response."),
            "response_chars": (_INT, "Generated characters."),
            "prompt_tokens": (_INT, "Length of the prompt in tokens."),
            "response_tokens": (_INT, "Generated tokens."),
            "turn": (_INT, "The turn that holds the reward, where the log has a row per turn."),
            "n_turns": (_INT, "Rows or trainable calls that the log holds for the rollout."),
            "policy_version": (_INT, "The oldest weights that sampled it."),
            "logprob_error": (_FLOAT, "Mean of exp(abs(trainer − sampler log-probability))."),
            "logprob_shift": (_FLOAT, "Mean of trainer − sampler log-probability."),
            "prompt_loss_tokens": (_INT, "Prompt tokens inside the loss mask."),
            "masked": (_BOOL, "Whether the trainer left it out of the loss."),
            "double_start": (_BOOL, "Whether its first two token IDs are equal."),
            "prediction_found": (_BOOL, "Whether the scorer's numeric `pred` is in the response."),
            "components": (_TEXT, "Reward components and scorer metrics, as a JSON object."),
            "extra": (_TEXT, "Every other field, as a JSON object."),
        },
    ),
    "requests": Table("One model call", _REQUEST),
    "triplets": Table(
        "A call that survives dedup",
        {**_REQUEST, "trainable": (_BOOL, "False for a failed call or one without tokens.")},
    ),
    "rejects": Table(
        "One unreadable line",
        {
            **_SOURCE,
            "reason": (_TEXT, "Why it could not be read."),
            "text": (_TEXT, "Its first 1,000 bytes."),
        },
    ),
    "groups": Table(
        "One group",
        {
            **_STEP,
            "group_id": _ROLLOUT["group_id"],
            **_STATISTICS,
            "signal": (
                _TEXT,
                "`mixed`; flat at `all_min`, `all_max` or an interior `constant`; "
                "`singleton` (one scored rollout); or `unscored`.",
            ),
        },
    ),
    "advantages": Table(
        "One rollout",
        {
            **_ROLLOUT,
            **_REWARD,
            "advantage": (_FLOAT, "The advantage under `estimator`."),
            "estimator": (_TEXT, "Declared, else found by replay, else the trainer's default."),
            "origin": (_TEXT, "`replayed` beside a logged advantage, otherwise `recomputed`."),
            **_SOURCE,
        },
    ),
    "steps": Table(
        "One step of one run and split",
        {
            **_STEP,
            "n_groups": (_INT, "Groups."),
            **_STATISTICS,
            **{
                f"n_{signal}": (_INT, f"Groups whose signal is `{signal}`.")
                for signal in ("mixed", "all_min", "all_max", "constant", "singleton", "unscored")
            },
            "flat_share": (_FLOAT, "The share of groups that are flat."),
        },
    ),
    "prompts": Table(
        "One prompt, across steps and runs",
        {
            "split": _STEP["split"],
            "data_source": (_TEXT, "The dataset or environment."),
            "task_id": (_TEXT, "The prompt's identity, where the log names tasks."),
            "prompt_key": (_TEXT, "Its identity otherwise."),
            "n_runs": (_INT, "Runs that drew it."),
            "n_exposures": (_INT, "Groups sampled from it."),
            "n_mixed": (_INT, "Those whose rewards differ."),
            "n_rollouts": _STATISTICS["n_rollouts"],
            "n_scored": _STATISTICS["n_scored"],
            "first_step": (_INT, "Its first step."),
            "last_step": (_INT, "Its last step."),
            "reward_mean": (_FLOAT, "Mean of the success metric."),
            "pass_rate": (_FLOAT, "The share of scored rollouts that succeed."),
            "steps": (pl.List(_INT), "The step of each exposure."),
            "pass_rates": (pl.List(_FLOAT), "The pass rate of each exposure."),
            "response_chars": (_INT, "Characters generated for it."),
            "response_tokens": (_INT, "Tokens generated for it."),
            "trend": (
                _TEXT,
                "`never_solved`, `always_solved`, `learning`, `regressing`, `steady`, `unscored`.",
            ),
        },
    ),
    "findings": Table(
        "The result of one check, in the last audit",
        {
            "name": (_TEXT, "The check."),
            "status": (_TEXT, "`passed`, `flagged` or `skipped`."),
            "severity": (_TEXT, "`error`, `warning` or `info`."),
            "count": (_INT, "How many were affected."),
            "total": (_INT, "How many were examined."),
            "unit": (_TEXT, "What `count` and `total` count."),
            "new": (_INT, "Evidence rows that the store's previous audit did not have."),
            "first_step": (_INT, "The first affected step."),
            "message": (_TEXT, "What was found, or why the check could not run."),
            "action": (_TEXT, "What to do next."),
            "query": (_TEXT, "SQL that returns all the evidence."),
        },
    ),
}
