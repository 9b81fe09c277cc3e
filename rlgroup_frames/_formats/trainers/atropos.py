"""Atropos's scored groups: one per line, as parallel lists."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from rlgroup_frames._formats.base import Format, Row
from rlgroup_frames._formats.messages import count_prompt_messages, to_text
from rlgroup_frames._formats.nested import at, to_list
from rlgroup_frames._formats.tokens import hash_tokens, starts_twice
from rlgroup_frames._formats.values import BadRecord
from rlgroup_frames._io.records import Record
from rlgroup_frames.schema._made_up_ids import make_id

_UNTRAINED = -100
_PER_TOKEN = ("advantages", "ref_logprobs", "inference_logprobs")
# What a chat template writes ahead of the policy's turn.
_POLICY_HEADER = re.compile(
    r"<\|im_start\|>assistant\n|assistant<\|end_header_id\|>\n*|<start_of_turn>model\n"
    r"|<\|assistant\|>\n?|<\uff5cAssistant\uff5c>|\[/INST\]"
)


class Atropos(Format):
    name = "atropos"
    _groups_on_line = (0, 0)

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        return isinstance(record.get("scores"), list) and bool(record.keys() & {"tokens", "masks"})

    def parse(self, record: Record) -> Sequence[Row]:
        scores = to_list(record.pop("scores", None), "scores")
        if not scores:
            raise BadRecord("not an Atropos group: it has no scores")
        lists = {n: to_list(record.pop(n, None), n) for n in ("tokens", "masks", "messages")}
        for name, values in lists.items():
            if values and len(values) != len(scores):
                raise BadRecord(f"it has {len(scores)} scores but {len(values)} {name}")
        last_line, last_n = self._groups_on_line
        line = self.cursor.line
        n = last_n + 1 if line == last_line else 0
        self._groups_on_line = line, n
        group = make_id(self.layout.name, line, n)
        rows = []
        for i, score in enumerate(scores):
            row = Row(logged_group_id=group, reward=self.reward(score, "scores"))
            row.extra = {
                name: value[i] if isinstance(value, list) and len(value) == len(scores) else value
                for name, value in record.items()
                if name not in _PER_TOKEN
            }
            row.masked = True if at(row.extra, "overrides", "set_advantage_to_zero") else None
            rows.append(row)
        _read_tokens(rows, lists["tokens"], lists["masks"])
        if sequences := _find_sequences(lists["messages"]):
            _read_sequences(rows, sequences, lists["tokens"])
        else:
            _read_messages(rows, lists["messages"])
        return rows


def _read_tokens(rows: list[Row], tokens: list[Any], masks: list[Any]) -> None:
    """Set the prompt's key from what all rollouts share before their first trained token.

    The mask alone can overstate the prompt, because some environments train only the last message.
    """
    prompts = []
    for row, ids, mask in zip(rows, tokens, masks, strict=False):
        ids, mask = to_list(ids, "tokens"), to_list(mask, "masks")
        start = next((n for n, label in enumerate(mask) if label != _UNTRAINED), None)
        row.response_key, row.double_start = hash_tokens(ids), starts_twice(ids)
        if start is not None:
            row.response_tokens = len(mask) - mask.count(_UNTRAINED)
            prompts.append(ids[:start])
    if prompts and (length := _count_shared(prompts)):
        prompt_key = hash_tokens(prompts[0][:length])
        for row in rows:
            row.prompt_key, row.prompt_tokens = prompt_key, length


def _find_sequences(episodes: list[Any]) -> list[str]:
    """For an environment without messages, Atropos logs each whole sequence as a user's message."""
    alone = [e[0] for e in episodes if isinstance(e, list) and len(e) == 1]
    texts = [at(message, "content") for message in alone if at(message, "role") == "user"]
    return texts if len(texts) == len(episodes) and all(type(t) is str for t in texts) else []


def _read_sequences(rows: list[Row], sequences: list[str], tokens: list[Any]) -> None:
    """Split whole sequences into prompt and response. Without a tokenizer, this is an estimate.

    The prompt is within the texts' common prefix, but that may include the start of the responses.
    """
    shared = sequences[0][: _count_shared(sequences)]
    cut, prompt_tokens = len(shared), rows[0].prompt_tokens
    shared_tokens = (
        _count_shared([to_list(ids, "tokens") for ids in tokens]) if prompt_tokens else 0
    )
    estimate = cut * min(1, (prompt_tokens or 0) / shared_tokens) if shared_tokens else cut
    ends = [header.end() for header in _POLICY_HEADER.finditer(shared)]
    if ends or estimate < cut:
        ends = ends or [edge.start() for edge in re.finditer(r"\b|$", shared)]
        cut = min(ends, key=lambda end: abs(end - estimate))
    for row, whole in zip(rows, sequences, strict=True):
        row.prompt, row.response = whole[:cut], whole[cut:]


def _read_messages(rows: list[Row], episodes: list[Any]) -> None:
    if not all(isinstance(messages, list) for messages in episodes):
        for row, messages in zip(rows, episodes, strict=True):
            row.response = to_text(messages, "assistant")
        return
    shared = _count_shared(episodes) if episodes else 0
    for row, messages in zip(rows, episodes, strict=False):
        last_turn = len(messages) - 1 - count_prompt_messages(messages[::-1])
        cut = max(count_prompt_messages(messages), min(shared, last_turn))
        row.prompt, row.response = (
            to_text(messages[:cut], "user"),
            to_text(messages[cut:], "assistant"),
        )
        if cut > shared:
            row.prompt_key = None  # the prompts differ, so each is keyed by its own text


def _count_shared(sequences: Sequence[Sequence[Any]]) -> int:
    """The length of their common prefix."""
    if sequences.count(sequences[0]) == len(sequences):
        return len(sequences[0])
    columns = enumerate(zip(*sequences, strict=False))
    shortest = min(map(len, sequences))
    return next((n for n, items in columns if items.count(items[0]) < len(items)), shortest)
