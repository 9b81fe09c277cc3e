"""Atropos's scored groups: one per line, as parallel lists."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlgroup_frames._sources.base import Record, Row, Source
from rlgroup_frames._sources.messages import opening, text
from rlgroup_frames._sources.tokens import sequence, starts_twice, token_key
from rlgroup_frames._sources.values import BadRecord

_UNTRAINED = -100
_PER_TOKEN = ("advantages", "ref_logprobs", "inference_logprobs")


class Atropos(Source):
    name = "atropos"
    _groups_on_line = (0, 0)

    @classmethod
    def matches(cls, record: Record, path: Path) -> bool:
        return isinstance(record.get("scores"), list) and bool(record.keys() & {"tokens", "masks"})

    def parse(self, record: Record) -> Sequence[Row]:
        scores = sequence(record.pop("scores", None), "scores")
        if not scores:
            raise BadRecord("not an Atropos group: it has no scores")
        lists = {n: sequence(record.pop(n, None), n) for n in ("tokens", "masks", "messages")}
        for name, values in lists.items():
            if values and len(values) != len(scores):
                raise BadRecord(f"it has {len(scores)} scores but {len(values)} {name}")
        line, n = self._groups_on_line
        self._groups_on_line = line, n = self.cursor.line, n + 1 if line == self.cursor.line else 0
        group = f"{self.layout.name}#L{line}" + f".{n}" * (n > 0)
        rows = []
        for i, score in enumerate(scores):
            row = Row(logged_group_id=group, reward=self.reward(score, "scores"))
            _read_episode(row, *(values[i] if values else None for values in lists.values()))
            row.extra = {
                name: value[i] if isinstance(value, list) and len(value) == len(scores) else value
                for name, value in record.items()
                if name not in _PER_TOKEN
            }
            rows.append(row)
        return rows


def _read_episode(row: Row, tokens: Any, masks: Any, messages: Any) -> None:
    tokens, masks = sequence(tokens, "tokens"), sequence(masks, "masks")
    start = next((n for n, label in enumerate(masks) if label != _UNTRAINED), None)
    if start is not None:
        row.prompt_key, row.response_key = token_key(tokens[:start]), token_key(tokens[start:])
        row.prompt_tokens, row.response_tokens = start, len(masks) - masks.count(_UNTRAINED)
        row.double_start = starts_twice(tokens)
    if isinstance(messages, list):
        cut = opening(messages)
        row.prompt, row.response = text(messages[:cut], "user"), text(messages[cut:], "assistant")
    else:
        row.response = text(messages, "assistant")
