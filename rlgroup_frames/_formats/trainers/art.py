"""OpenPipe ART's `models/{model}/trajectories/{split}/{step}.parquet`."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from rlgroup_frames._formats.base import Format, Row
from rlgroup_frames._formats.components import pick_numbers
from rlgroup_frames._formats.conversations import (
    join_histories,
    omit,
    pick_objects,
    split_conversation,
    sum_counts,
)
from rlgroup_frames._formats.nested import at, from_json
from rlgroup_frames._formats.places import Place
from rlgroup_frames._formats.values import BadRecord, to_count, to_finish_reason, to_id
from rlgroup_frames._io.records import Record, Skip

_AS_JSON = ("metrics", "metadata", "tools", "group_metadata", "group_metrics")


class Art(Format):
    name = "openpipe-art"
    estimator = "art/grpo"

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        own = {"group_index", "reward", "metrics", "metadata", "tools", "logs", "messages"}
        return record.keys() >= own

    @classmethod
    def place(cls, path: PurePath) -> Place:
        where, folder = super().place(path), path.parent
        if folder.parent.name == "trajectories":
            split = "train" if folder.name.startswith("train") else "validation"
            where = where._replace(root=folder.parent.parent, split=split)
        step = re.match(r"(\d{1,12})\.", path.name)
        return where._replace(step=int(step[1])) if step else where

    def parse(self, record: Record) -> Sequence[Row] | Skip:
        if "group_index" not in record:
            raise BadRecord("not an ART row: it lacks group_index")
        if record.get("trajectory_index") is None and record.get("reward") is None:
            return Skip("placeholder for a group without trajectories")
        record |= {name: from_json(record.get(name)) for name in _AS_JSON}
        whole = from_json(record.pop("trajectory_json", None))
        flat = pick_objects(record.pop("messages", None))
        said, exchanges = pick_objects(at(whole, "messages_and_choices")), _list_exchanges(whole)
        choices = [item for item in said if "finish_reason" in item]
        choices += [c for e in exchanges for c in pick_objects(at(e, "response", "choices"))[:1]]
        messages = [_to_message(item) for item in said] or join_histories(
            map(_build_history, exchanges)
        )
        messages = messages or [m | {"tool_calls": from_json(m.get("tool_calls"))} for m in flat]
        # Few-shot examples in the prompt also have the assistant's role.
        sampled = ["finish_reason" in item or bool(item.get("trainable")) for item in said or flat]
        prompt, response = split_conversation(
            messages, sampled.index(True) if True in sampled else None
        )
        metrics = pick_numbers(record.pop("metrics"))
        tokens = (at(exchange, "response", "usage", "completion_tokens") for exchange in exchanges)
        row = Row(
            logged_group_id=self._name_group(to_id(record.pop("group_index"))),
            task_id=to_id(at(record, "metadata", "scenario_id")),
            prompt=prompt,
            response=response,
            reward=self.reward(record.pop("reward", None), "reward"),
            finish_reason=to_finish_reason(choices[-1].get("finish_reason")) if choices else None,
            response_tokens=sum_counts(tokens),
            policy_version=to_count(at(whole, "initial_policy_version")),
            components=metrics,
            extra=omit(record, "format_version", "group_json"),
        )
        return [row]

    def _name_group(self, index: str | None) -> str | None:
        """Every file numbers its groups from 0, and a step may have several evaluations."""
        folder = PurePath(self.layout.name).parent.name
        return index if index is None or folder in ("", "train", "val") else f"{folder}/{index}"


def _to_message(item: Record) -> Record:
    message = item.get("message") if "finish_reason" in item else item
    return message if isinstance(message, dict) else {"role": "assistant", "content": ""}


def _list_exchanges(trajectory: Any) -> list[Record]:
    """A trajectory's model calls under all APIs, ordered by start time."""
    by_api = at(trajectory, "exchanges")
    lists = by_api.values() if isinstance(by_api, dict) else ()
    calls = [call for calls in lists for call in pick_objects(calls)]
    return sorted(calls, key=lambda call: str(call.get("start_time")))


def _build_history(exchange: Record) -> list[Record]:
    """A call's request and its answer, as messages."""
    request, response = exchange.get("request"), exchange.get("response")
    system = at(request, "system") or at(request, "instructions")
    asked = at(request, "messages") or at(request, "input") or at(request, "prompt")
    messages = [{"role": "system", "content": system}] if system else []
    messages += (
        [{"role": "user", "content": asked}] if isinstance(asked, str) else pick_objects(asked)
    )
    if choices := pick_objects(at(response, "choices")):
        answer = {"role": "assistant", "content": choices[0].get("text")}
        return messages + (pick_objects([choices[0].get("message")]) or [answer])
    if content := at(response, "content"):
        return [*messages, {"role": "assistant", "content": content}]
    return messages + pick_objects(at(response, "output"))
