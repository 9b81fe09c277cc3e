"""Where the prompt of a finished conversation ends."""

import polars as pl

from rlgroup_frames._errors import make_unknown_error
from rlgroup_frames._transforms.frames import Frame
from rlgroup_frames._transforms.inputs import check_frame
from rlgroup_frames._transforms.values import as_integer


def initial_prompts(conversations: Frame, boundary: str = "length") -> pl.LazyFrame:
    """Find the tokens of the prompt that each finished conversation started from.

    Args:
        conversations: A row per conversation, with `messages` (a list of structs that have `role`
            and `token_ids`) and `prompt_length` in tokens.
        boundary: `"length"` takes whole leading messages until they hold `prompt_length` tokens,
            so assistant turns in the prompt stay. `"role"` needs no length and takes every user
            and system message, as NeMo RL 0.6 did. That rule wrongly merges and splits groups, and
            is here only for comparison.

    Returns:
        The same rows, in order, plus `prompt_token_ids`. It is null where `messages`, or the length
        that the rule needs, is null.

    Raises:
        RlgroupError: A column is missing, a length is not a number, or the boundary is unknown.

    >>> messages = [{"role": "user", "token_ids": [1, 2]}, {"role": "assistant", "token_ids": [3]}]
    >>> conversations = pl.DataFrame({"messages": [messages], "prompt_length": [2]})
    >>> initial_prompts(conversations).collect()["prompt_token_ids"].to_list()
    [[1, 2]]
    """
    if boundary not in ("length", "role"):
        raise make_unknown_error("boundary", boundary, ["length", "role"])
    needed = ["messages", "prompt_length"] if boundary == "length" else ["messages"]
    frame = check_frame(conversations, needed).drop("prompt_token_ids", strict=False)
    messages = pl.col("messages")
    tokens = pl.element().struct["token_ids"].cast(pl.List(pl.Int64))
    known = messages.is_not_null()
    if boundary == "role":
        chosen = messages.list.filter(pl.element().struct["role"].is_in(["user", "system"]))
    else:
        length = as_integer(frame, "prompt_length")
        known &= length.is_not_null()
        sizes = tokens.list.len().cast(pl.Int64).fill_null(0)
        starts = messages.list.eval(sizes.cum_sum() - sizes)
        inside = (starts - length).list.eval(pl.element() < 0)
        chosen = messages.list.head(inside.list.sum().fill_null(0))
    ids = chosen.list.eval(tokens.explode(empty_as_null=False, keep_nulls=False))
    return frame.with_columns(prompt_token_ids=pl.when(known).then(ids))
