"""`inspect_tokens`: where and why sampler and trainer disagree."""

import os
from typing import Any

from rlgroup_frames._api.run import Run, read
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
    """Name the cause of sampler–trainer mismatch, and show where it lies.

    Args:
        run: A `Run`, or anything that `read` takes.
        rollout_id: The response to shade. By default, that with the largest mean absolute gap.
        step: Take the response from this step.
        run_id: The run, if there are several.
        split: The split to examine. By default, training.
        tokenizer: What gives the tokens' text: a `tokenizer.json`, a folder that holds one, or a
            model's name on the Hugging Face Hub. It needs the `tokenizers` extra.
        full: Show all of a long response.

    Raises:
        RlgroupError: If the log lacks per-token values, no rollout fits, or the tokenizer cannot
            be loaded.

    >>> import polars as pl
    >>> values = {"sampler_logprobs": [[-1.0, -2.0]], "trainer_logprobs": [[-1.0, -2.5]]}
    >>> inspect_tokens(pl.DataFrame({"reward": [1], **values})).response["gap"].to_list()
    [0.0, -0.5]
    """
    decode = None if tokenizer is None else load_tokenizer(tokenizer)
    catalog = (run if isinstance(run, Run) else read(run))._opened.catalog
    name = None if rollout_id is None else str(rollout_id)
    found = break_down(catalog, name, run_id=run_id, split=split, step=step, decode=decode)
    return Mismatch(**vars(found), _is_full=full)
