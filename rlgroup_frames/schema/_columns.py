"""How a table is declared, and the columns that several share."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl


@dataclass(frozen=True)
class Table:
    """What a row is, and each column's type and meaning."""

    row: str
    columns: dict[str, tuple[pl.DataType, str]]

    @cached_property
    def schema(self) -> pl.Schema:
        return pl.Schema({name: dtype for name, (dtype, _) in self.columns.items()})


TEXT, INT, FLOAT, BOOL = pl.String(), pl.Int64(), pl.Float64(), pl.Boolean()
# A struct whose fields are not declared here.
ANY_FIELDS = pl.Struct({})

STEP = {
    "run_id": (TEXT, "The run: a logged run id, or else the name of its folder or file."),
    "split": (TEXT, "`train`, `validation`, or null where the log does not say."),
    "step": (INT, "The training step."),
}
DATA_SOURCE = {"data_source": (TEXT, "The dataset or environment.")}
SOURCE = {
    "source_file": (TEXT, "The log file."),
    "source_line": (INT, "The line in that file, or the row of a binary file, counted from 1."),
}
ROLLOUT = {
    **STEP,
    "group_id": (TEXT, "The group within its step. A logged id appears unchanged."),
    "rollout_id": (TEXT, "The logged id, or else the file and line, as in `3.jsonl#L17`."),
}
REWARD = {
    "reward": (FLOAT, "The total reward. Missing is null, and NaN stays NaN."),
    "logged_advantage": (FLOAT, "The advantage that the trainer wrote."),
}
STATISTICS = {
    "n_rollouts": (INT, "The number of rollouts."),
    "n_scored": (INT, "Rollouts with a finite reward. The statistics cover only these."),
    "reward_mean": (FLOAT, "Mean reward."),
    "reward_std": (FLOAT, "Sample standard deviation."),
    "reward_min": (FLOAT, "Lowest reward."),
    "reward_max": (FLOAT, "Highest reward."),
}
REQUEST = {
    "run_id": STEP["run_id"],
    "rollout_id": (TEXT, "The rollout that made the call."),
    "attempt_id": (TEXT, "The attempt of that rollout. A retried rollout has several."),
    "seq": (INT, "The call's position among all events of the attempt, from 0."),
    "prompt_key": (
        TEXT,
        "Hash of the prompt's token IDs. Null unless they are a non-empty list of integers.",
    ),
    "status": (TEXT, "`ok`, `error`, or null where the log does not say."),
    "http_status": (INT, "The HTTP status that the model server returned."),
    "finish_reason": (TEXT, "Why generation stopped."),
    "prompt_tokens": (INT, "Number of prompt token IDs."),
    "response_tokens": (INT, "Number of response token IDs."),
    "response": (TEXT, "The response text."),
    **SOURCE,
}
