"""Align a rollout's per-token lists with each other, and trim them to its generated tokens."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from rlgroup_frames._formats.base import Row
from rlgroup_frames._formats.tokens import are_placeholders

# Stands for null among log-probabilities, where NaN must stay NaN.
MISSING = math.inf

# The names that each list goes by, best first.
_IDS = ["token_ids", "completion_ids", "response_ids", "response_token_ids", "output_ids", "tokens"]
_MASKS = ["loss_mask", "token_loss_mask", "response_mask", "completion_mask", "action_mask", "mask"]
_SAMPLER = ["sampler_logprobs", "generation_logprobs", "rollout_log_probs", "inference_logprobs"]
_SAMPLER += ["sampling_per_token_logps", "rollout_logprobs", "sampling_logprobs", "vllm_logprobs"]
_TRAINER = ["trainer_logprobs", "prev_logprobs", "old_log_probs", "old_per_token_logps"]
_TRAINER += ["old_logprobs", "train_logprobs"]
# These are taken as the sampler's if it has no list, and otherwise as the trainer's.
_EITHER = ["logprobs", "log_probs"]
# A record without any of these has no lists worth taking.
TELLING = frozenset(["token_ids", *_SAMPLER, *_TRAINER, *_EITHER])
_NUMBERS = frozenset([float, int, type(None)])


class TokenLists(NamedTuple):
    """Entry i of each describes generated token i. The first three are numpy arrays."""

    in_loss: Any
    sampler: Any = None
    trainer: Any = None
    # JSON lists.
    token_ids: bytes | None = None
    texts: bytes | None = None
    # Whether sampler and trainer both logged log-probabilities, but they could not be aligned.
    is_unpaired: bool = False
    # JSON, for prime-rl. In a trace: the start and length of each node along each branch. In an
    # update to a trace: the number of the branch.
    branches: bytes | None = None
    # If it is unpaired: the length of the trainer's list minus that of the sampler's.
    surplus: int | None = None


def take_lists(row: Row) -> TokenLists | None:
    """Take the lists out of a row's other fields, if it has them under the usual names."""
    fields, prompt = row.extra, row.prompt_tokens or 0

    def take(names: list[str], convert: Callable[[list[Any]], Any]) -> Any:
        for name in names:
            value = fields.get(name)
            if type(value) is list and len(value) == 1 and type(value[0]) is list:
                value = value[0]  # a batch of one
            if type(value) is list and value and (found := convert(value)) is not None:
                del fields[name]
                return found
        return None

    sampler, trainer = take(_SAMPLER, as_logprobs), take(_TRAINER, as_logprobs)
    if sampler is None:
        sampler = take(_EITHER, as_logprobs)
    if trainer is None:
        trainer = take(_EITHER, as_logprobs)
    has_logprobs = sampler is not None or trainer is not None
    ids = take(_IDS if has_logprobs else _IDS[:1], as_ids)
    if not has_logprobs and ids is None:
        return None
    mask = take(_MASKS, as_mask)
    # TRL keeps the tools' tokens out of the loss with a second mask.
    if (own := take(["tool_mask"], as_mask)) is not None:
        mask = own if mask is None else mask & own if len(own) == len(mask) else mask
    width = min(len(own) for own in (sampler, trainer, mask, ids) if own is not None)
    if mask is None and row.response_tokens and width == prompt + row.response_tokens:
        mask = as_mask([0] * prompt + [1] * row.response_tokens)
    # `input_ids` may also be the prompt alone, so its length must match.
    ids = ids or take(["input_ids"], lambda own: as_ids(own) if len(own) == width else None)
    return line_up(mask, sampler, trainer, ids, take(["tokens"], _as_texts), prompt)


def as_logprobs(values: Any) -> Any:
    """A list of numbers and nulls as a numpy array, and None for anything else."""
    import numpy as np

    # JSON has no NaN or infinity, and some writers spell every number as text.
    kinds = set(map(type, values)) if type(values) is list else set()
    if not kinds or not kinds <= _NUMBERS | {str}:
        return None
    if type(None) in kinds:
        values = [MISSING if value is None else value for value in values]
    try:
        return np.array(values, np.float64)
    except (OverflowError, ValueError):
        return None


def as_mask(values: Any) -> Any:
    import numpy as np

    if type(values) is list and set(map(type, values)) == {bool}:
        return np.frombuffer(bytes(values), np.bool_)
    numbers = as_logprobs(values)
    return None if numbers is None else ~_is_blank(numbers)


def as_ids(values: list[Any]) -> list[int] | None:
    is_ids = set(map(type, values)) == {int} and -(2**63) <= min(values) <= max(values) < 2**63
    return values if is_ids else None


def _as_texts(values: list[Any]) -> list[str | None] | None:
    return values if set(map(type, values)) <= {str, type(None)} else None


def line_up(
    mask: Any,
    sampler: Any,
    trainer: Any,
    ids: list[int] | None = None,
    texts: list[str | None] | None = None,
    prompt: int = 0,
) -> TokenLists | None:
    """Align the lists. Each may cover the sequence, the response or the loss tokens, or be padded.

    `prompt` is the number of prompt tokens, or 0 if that is unknown.
    """
    import numpy as np

    sides = [None if _is_unlogged(side) else side for side in (sampler, trainer)]
    logged = [side for side in sides if side is not None]
    has_mask = mask is not None
    if not has_mask:
        mask = np.ones(min(map(len, logged), default=len(ids or texts or ())), np.bool_)
    whole = len(ids or texts or ())
    sampler, trainer = (None if s is None else _fit(s, mask, prompt, whole) for s in sides)
    start, stop = _find_generated(mask, sampler, trainer, prompt, has_mask=has_mask)
    if start >= stop:
        return None

    def encode_generated(values: list[Any] | None) -> bytes | None:
        if not values or (offset := _find_offset(len(values), mask, prompt)) is None:
            return None
        own = [None] * (-offset - start) + values[max(0, offset + start) : max(0, offset + stop)]
        return msgspec.json.encode((own + [None] * (stop - start - len(own)))[: stop - start])

    is_unpaired = len(logged) == 2 and (sampler is None or trainer is None)
    return TokenLists(
        mask[start:stop],
        None if sampler is None else sampler[start:stop],
        None if trainer is None else trainer[start:stop],
        encode_generated(ids),
        encode_generated(texts),
        is_unpaired=is_unpaired,
        surplus=len(logged[1]) - len(logged[0]) if is_unpaired else None,
    )


def _is_blank(logprobs: Any) -> Any:
    return (logprobs == 0) | (logprobs == MISSING)


def _is_unlogged(logprobs: Any) -> bool:
    return are_placeholders(logprobs) or bool(_is_blank(logprobs).all())


def _find_offset(length: int, mask: Any, prompt: int) -> int | None:
    """The index in a list that matches the mask's first entry. Negative if it starts later."""
    width = len(mask)
    if length >= width:
        return prompt if 0 < prompt <= length - width else length - width
    first, stop = int(mask.argmax()), width - int(mask[::-1].argmax())
    if length == stop:  # it lacks the padding
        return 0
    if length in (width - first, stop - first):  # it lacks the prompt
        return -first
    # A sequence's first token has no log-probability.
    return -1 if first and length == width - 1 else None


def _fit(values: Any, mask: Any, prompt: int, whole: int) -> Any:
    """Pad or trim log-probabilities to the mask's length. None if the alignment is unknown."""
    import numpy as np

    width, length = len(mask), len(values)
    if length == width:
        return values
    if length > width:
        if _is_blank(values[width:]).all():
            return values[:width]
        if 0 < prompt <= length - width:
            return values[prompt : prompt + width]
        is_whole = whole > width and length in (whole, whole - 1)
        is_whole |= prompt > 1 and length == prompt + width - 1
        return values[-width:] if is_whole or _is_blank(values[:-width]).all() else None
    fitted = np.full(width, MISSING)
    if length == np.count_nonzero(mask):
        fitted[mask] = values
    elif (offset := _find_offset(length, mask, prompt)) is not None:
        fitted[-offset : length - offset] = values
    else:
        return None
    return fitted


def _find_generated(
    mask: Any, sampler: Any, trainer: Any, prompt: int, *, has_mask: bool
) -> tuple[int, int]:
    """Where the generated tokens start and stop. The sampler scores no prompt and no padding."""
    import numpy as np

    scored = trainer if sampler is None and not has_mask else sampler
    is_scored = np.zeros_like(mask) if scored is None else ~_is_blank(scored)
    is_real = is_scored | mask if has_mask or scored is None else is_scored
    if not is_real.any():
        return 0, 0
    start, stop = int(is_real.argmax()), len(mask) - int(is_real[::-1].argmax())
    if has_mask:
        is_prompt = prompt < stop and mask.any() and not mask[:prompt].any()
        return max(start, prompt) if is_prompt else start, stop
    # Without a mask, a single 0 at either end is more likely a near-certain token than padding.
    return start if start > 1 else 0, stop if stop < len(mask) - 1 else len(mask)
