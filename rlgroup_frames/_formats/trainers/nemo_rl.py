"""NeMo RL's `train_data_step{N}.jsonl` and `val_data_step{N}.jsonl`."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any

import msgspec
from msgspec.structs import replace

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.messages import join_bare_messages, to_text
from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.token_lists import TokenLists
from rlgroup_frames._formats.tokens import are_placeholders, find_unsampled
from rlgroup_frames._formats.trainers.nemo_arrays import (
    NAMES,
    Arrays,
    decode_arrays,
    read_raw_arrays,
)
from rlgroup_frames._formats.values import BadRecord, to_count, to_id, to_number, unwrap_single
from rlgroup_frames._io.records import Record
from rlgroup_frames.schema._quirks import Quirk

_MAX_PROMPT_MESSAGES = 64
# The single-controller trainer names each sample after its group.
_SAMPLE_ID = re.compile(r"(.+)_g\d+")


class NemoRl(Format):
    name = "nemo-rl"
    estimator = "nemo/grpo"
    quirks = (
        Quirk.LOGS_ADVANTAGES,
        Quirk.GROUPS_LIKE_US,
        Quirk.CUTS_PROMPT_BY_ROLE,
        Quirk.SPLITS_KEYED_APART,
    )
    decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        listed = [isinstance(record.get(name), list) for name in ("content", "token_loss_mask")]
        return "rewards" in record and any(listed)

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        has_tokens = any("token_ids" in record for record in sample)
        split = layout.split or ("train" if has_tokens else None)
        return replace(layout, split=split, whole=not has_tokens)

    @cached_property
    def _uncut(self) -> list[tuple[Row, list[Any]]]:
        return []

    def parse(self, record: Record) -> Sequence[Row]:
        if not record.keys() & {"content", "token_ids"}:
            raise BadRecord("not a NeMo RL row: it lacks content and token_ids")
        advantages = record.pop("advantages", None)
        arrays = read_raw_arrays(record)
        fields = {n: _unwrap(v) for n, v in record.items() if not (arrays and n in NAMES)}
        pop = fields.pop
        # With dynamic sampling `rewards` comes from the unfiltered batch and describes other rows.
        field = "filtered_rewards" if "filtered_rewards" in fields else "rewards"
        weight = to_number(pop("sample_loss_mask", None), "sample_loss_mask")
        sample = to_id(pop("sample_id", None))
        grouped = _SAMPLE_ID.fullmatch(sample or "")
        pop("prompt_ids", None)  # `token_ids` starts with them
        row = Row(
            step=to_count(fields.get("step")) if self.layout.step is None else None,
            rollout_id=sample,
            logged_group_id=grouped[1] if grouped else None,
            policy_version=to_count(at(fields, "metadata", "weight_version")),
            reward=self.reward(pop(field, None), field),
            masked=None if weight is None else weight == 0,
            data_source=to_id(at(fields, "agent_ref", "name")),
            extra=fields,
        )
        content = pop("content", None)
        if content is None:
            content = []
        messages = content if isinstance(content, list) else [content]
        if arrays or ("token_ids" in fields and "token_loss_mask" in fields):
            _read_tokens(row, fields, messages, arrays)
        elif self.layout.whole:
            self._uncut.append((row, messages))
        else:
            raise BadRecord("it lacks token_ids or token_loss_mask, so its prompt is unknown")
        _read_advantage(row, advantages)
        return [row]

    def finish(self) -> None:
        """Without tokens, the prompt's end is unmarked. Choose the cut that gives equal groups."""
        cuts = [_list_cuts(messages) for _, messages in self._uncut]

        def cut_prompts(depth: int) -> list[str | None]:
            return [
                _join(messages[: ends[min(depth, len(ends) - 1)]], "user")
                for (_, messages), ends in zip(self._uncut, cuts, strict=True)
            ]

        def score_cut(depth: int) -> tuple[float, int]:
            sizes = Counter(Counter(cut_prompts(depth)).values())
            size, groups = max(sizes.items(), key=lambda item: item[0] * item[1])
            return (size * groups if size > 1 else 0, groups if size > 1 else 0)

        if not cuts:
            return
        depth = max(range(max(map(len, cuts))), key=score_cut)
        prompts = cut_prompts(depth)
        for (row, messages), ends, prompt in zip(self._uncut, cuts, prompts, strict=True):
            row.prompt = prompt
            row.response = _join(messages[ends[min(depth, len(ends) - 1)] :], "assistant")


def _unwrap(value: Any) -> Any:
    if isinstance(value, msgspec.Raw):
        try:
            value = msgspec.json.decode(value)
        except msgspec.DecodeError:
            raise BadRecord("it holds a number or a character that is out of range") from None
    return unwrap_single(value)


def _read_advantage(row: Row, advantages: Any) -> None:
    """Take the advantage at the first generated token, unless a penalty has overwritten it.

    In that case, the prompt's positions still hold the advantage from the group.
    """
    start = row.prompt_tokens or 0
    own = row.logged_advantage = _get_advantage(advantages, start)
    if not start or own is None or (given := _get_advantage(advantages, 0)) in (own, None):
        return
    # Some estimators set the prompt's positions to 0. Then only a whole number below -1 is taken as
    # a penalty.
    is_penalty = given != 0 or (own < -1 and own.is_integer())
    if is_penalty and given == _get_advantage(advantages, start - 1):
        row.logged_advantage, row.extra["advantage_override"] = given, own


def _get_advantage(value: Any, position: int) -> float | None:
    """The value at one token. The rest of a long list is never decoded."""
    if isinstance(value, msgspec.Raw):
        raw = bytes(value)
        if item := _find_repeated_item(raw, position):
            return to_number(item.strip(b"[ ").decode(), "advantages")
        items = raw.split(b",", position + 1)
        if len(items) > position + 1 and items[0].startswith(b"[["):
            return to_number(items[position].strip(b"[ ").decode(), "advantages")
    value = _unwrap(value)
    if isinstance(value, list):
        value = value[min(position, len(value) - 1)] if value else None
    return to_number(value, "advantages")


def _find_repeated_item(raw: bytes, position: int) -> bytes | None:
    """The list's first item, if it is repeated up to `position`, as it usually is."""
    item = raw[2 : raw.find(b",") + 1]
    space = b" " if raw.startswith(b" ", 2 + len(item)) else b""
    return item[:-1] if raw.startswith(b"[[" + item + (space + item) * position) else None


def _read_tokens(row: Row, fields: Record, messages: list[Any], arrays: Arrays | None) -> None:
    """The prompt ends where the run of mask 1s holding the first sampled token begins.

    Older masks also cover assistant turns in the history, whose sampler log-probabilities are 0.
    """
    import numpy as np

    try:
        arrays = arrays or decode_arrays(fields)
        key, (_, width, twice, mask, sampler, trainer) = arrays.key, arrays
        length = to_count(fields.get("input_lengths")) or width
        first = mask.find(1)
        if first < 0:
            row.prompt_key, row.response_tokens = key(0, length), 0
            return
        span = slice(first, mask.rfind(1) + 1)
        inside = np.frombuffer(mask, np.bool_)[span]
        sampler = np.zeros(len(inside)) if sampler is None else sampler
        start = mask.rfind(0, 0, first + int((inside & (sampler != 0)).argmax())) + 1
        lists = row.token_lists = TokenLists(
            inside[start - first :],
            None if are_placeholders(sampler) else sampler[start - first :],
            None if are_placeholders(trainer) else trainer[start - first :],
            token_ids=arrays.ids(start, span.stop) if span.stop <= width else None,
        )
        if any(side is not None and side.shape != lists.in_loss.shape for side in lists[1:3]):
            raise ValueError
        if lists.sampler is not None and lists.trainer is not None:
            # From here on, the mask is that of the tokens which the policy sampled.
            mask = mask[:start] + _drop_foreign_tokens(row, lists).tobytes() + mask[span.stop :]
    except (TypeError, ValueError, OverflowError):
        raise BadRecord("its mask and log-probabilities are not numbers of one length") from None
    row.prompt_key, row.double_start = key(0, start), twice
    row.prompt_tokens, row.response_tokens = start, mask.count(1, start)
    row.prompt_loss_tokens = mask.count(1, 0, start)
    row.response_key = key(start, span.stop)
    if any(messages):
        # Messages carry no roles here. Each generated turn is followed by the environment's.
        turns = mask.count(b"\0\1", start) + 1
        closing = length > mask.rfind(1) + 1 or messages[-1] == ""
        cut = max(1, len(messages) - (2 * turns - 1 + closing))
        row.prompt = _join(messages[:cut], "user")
        row.response = _join(messages[cut:], "assistant")


def _drop_foreign_tokens(row: Row, lists: TokenLists) -> Any:
    """The loss mask without tokens that a tool wrote. `logprob_error` leaves those out too."""
    import numpy as np

    foreign = find_unsampled(np.where(lists.in_loss, lists.sampler, -1.0), lists.trainer)
    row.foreign_loss_tokens = int(np.count_nonzero(foreign))
    if not row.foreign_loss_tokens:
        return lists.in_loss
    own = lists.in_loss & ~foreign
    with np.errstate(invalid="ignore"):
        gaps = (lists.trainer - lists.sampler)[own]
    row.logprob_error = float("nan")
    if np.isfinite(gaps).all():
        row.logprob_error = float(np.exp(np.minimum(np.abs(gaps), 80)).mean())
        row.logprob_shift = float(gaps.mean())
    return own


def _list_cuts(messages: list[Any]) -> list[int]:
    roles = [at(message, "role") for message in messages[:_MAX_PROMPT_MESSAGES]]
    if any(roles):
        return [n for n, role in enumerate(roles) if role == "assistant"] or [len(messages)]
    return list(range(1, len(roles) - 1)) or [1]


def _join(messages: list[Any], role: str) -> str | None:
    if all(isinstance(message, str) for message in messages):
        return join_bare_messages(messages, role)
    return to_text(messages, role)
