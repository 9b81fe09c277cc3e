"""Agent Lightning's dedup of model calls, with a null-safe key."""

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._transforms.formulas import JSON_SPACE, token_key
from rlgroup_frames._transforms.frames import Frame, optional
from rlgroup_frames._transforms.inputs import check_frame, put_back, set_aside
from rlgroup_frames._transforms.values import as_key, is_text

ATTEMPT_KEY = ["run_id", "rollout_id", "attempt_id"]

_OPTIONAL = ["run_id", "prompt_key", "prompt_token_ids"]
_OPTIONAL += ["status", "http_status", "response_tokens", "response_token_ids"]
_EMPTY = rf'^{JSON_SPACE}(\[{JSON_SPACE}\]|\{{{JSON_SPACE}\}}|null|false|0|"")?{JSON_SPACE}$'


def triplets(requests: Frame) -> pl.LazyFrame:
    """Drop repeated model calls: within an attempt, the last call with each prompt stays.

    Args:
        requests: A row per call, with `rollout_id`, `attempt_id`, `seq`, and `prompt_token_ids` (a
            list or JSON text) or a stored `prompt_key`. Token ids identify a prompt only if they
            are a non-empty list of integers, and a call with no identified prompt always stays.
            `run_id` is read if present.

    Returns:
        One row per call that stays, sorted by run, rollout, attempt and `seq`, plus `trainable`.
        `trainable` is false if `status`, `http_status`, `response_tokens` or `response_token_ids`
        shows a failed or empty call.

    Raises:
        RlgroupError: A column is missing, misspelled (`Run_ID`) or of the wrong type.

    >>> calls = pl.DataFrame({"rollout_id": "r", "attempt_id": "0", "seq": [0, 1, 2, 3],
    ...                       "prompt_token_ids": [[], None, [7], [7]]})
    >>> triplets(calls).collect()["seq"].to_list()
    [0, 1, 3]
    """
    frame = check_frame(requests, ["rollout_id", "attempt_id", "seq"], _OPTIONAL)
    schema = frame.collect_schema()
    if "prompt_key" not in schema and "prompt_token_ids" not in schema:
        raise RlgroupError("The frame needs a prompt_token_ids or a prompt_key column.")
    run, stored = optional(frame, {"run_id": pl.String, "prompt_key": pl.String})
    calls = set_aside(
        frame,
        run,
        *(as_key(frame, name) for name in ["rollout_id", "attempt_id", "seq"]),
        key=pl.coalesce(_raw_key(schema.get("prompt_token_ids")), stored),
        trainable=is_trainable(frame),
    )
    survivors = calls.sort(*ATTEMPT_KEY, "seq", maintain_order=True).filter(
        pl.col("key").is_null()
        | pl.col("rollout_id").is_null()
        | pl.struct(*ATTEMPT_KEY, "key").is_last_distinct()
    )
    return put_back(survivors, "trainable")


def is_trainable(requests: pl.LazyFrame) -> pl.Expr:
    """Whether a call succeeded and produced tokens, as far as the frame shows."""
    status, http_status, tokens = optional(
        requests, {"status": pl.String, "http_status": pl.Int64, "response_tokens": pl.Int64}
    )
    usable = status.ne_missing("error") & (http_status.fill_null(0) < 400) & tokens.ne_missing(0)
    dtype = requests.collect_schema().get("response_token_ids")
    ids = pl.col("response_token_ids")
    if dtype is None:
        return usable
    if isinstance(dtype, pl.List):
        return usable & (ids.list.len() > 0).fill_null(False)
    if is_text(dtype):
        return usable & ~ids.cast(pl.String).str.contains(_EMPTY).fill_null(True)
    return usable & ids.is_not_null()


def _raw_key(dtype: pl.DataType | None) -> pl.Expr:
    ids = pl.col("prompt_token_ids")
    if is_text(dtype):
        return token_key(ids.cast(pl.String))
    if isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_integer():
        return token_key(ids.cast(pl.List(dtype.inner)))
    return pl.lit(None, pl.String)
