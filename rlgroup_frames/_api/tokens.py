"""`inspect_tokens`: where and why sampler and trainer disagree."""

import os
from typing import Any

from rlgroup_frames._api.run import open_run
from rlgroup_frames._io.tokenizer import load_tokenizer
from rlgroup_frames._queries.tokens import break_down
from rlgroup_frames._report.tokens import Mismatch


def inspect_tokens(
    run: Any,
    rollout_id: str | None = None,
    *,
    step: int | None = None,
    run_id: str | None = None,
    split: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    full: bool = False,
) -> Mismatch:
    """Show where and why the sampler's and the trainer's log-probabilities differ.

    Args:
        run: A `Run`, or anything that `read` takes.
        rollout_id: The response to show token by token. The default is the one with the largest
            mean absolute difference.
        step: Choose that response from this step.
        run_id: The run to examine, if there are several.
        split: The split to examine. The default is training.
        tokenizer: Decode token ids with this: a `tokenizer.json`, its folder, or a model's name on
            the Hugging Face Hub. It needs the `tokenizers` extra.
        full: Do not shorten a long response.

    Returns:
        A `Mismatch`, with the likely cause, and one response with the difference at each token.

    Raises:
        RlgroupError: If the log has no per-token values, no rollout matches, or the tokenizer
            cannot be loaded.

    >>> import polars as pl
    >>> import rlgroup_frames as rf
    >>> values = {"sampler_logprobs": [[-1.0, -2.0]], "trainer_logprobs": [[-1.0, -2.5]]}
    >>> rf.inspect_tokens(pl.DataFrame({"reward": [1], **values})).response["gap"].to_list()
    [0.0, -0.5]
    """
    decode = None if tokenizer is None else load_tokenizer(tokenizer)
    catalog = open_run(run)._opened.catalog
    name = None if rollout_id is None else str(rollout_id)
    found = break_down(catalog, name, run_id=run_id, split=split, step=step, decode=decode)
    return Mismatch(**vars(found), _is_full=full)
