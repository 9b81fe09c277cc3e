"""OpenPipe ART's `models/{model}/trajectories/{split}/{step}.parquet`."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from rlgroup_frames._formats.base import Format, Row
from rlgroup_frames._formats.components import numbers_in
from rlgroup_frames._formats.conversations import chained, objects, sides, summed, without
from rlgroup_frames._formats.nested import at, from_json
from rlgroup_frames._formats.places import Place
from rlgroup_frames._formats.values import BadRecord, count_or_none, finish_reason, identifier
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
        flat = objects(record.pop("messages", None))
        said, exchanges = objects(at(whole, "messages_and_choices")), _exchanges(whole)
        choices = [item for item in said if "finish_reason" in item]
        choices += [c for e in exchanges for c in objects(at(e, "response", "choices"))[:1]]
        messages = [_from_choice(item) for item in said] or chained(map(_history, exchanges))
        messages = messages or [m | {"tool_calls": from_json(m.get("tool_calls"))} for m in flat]
        # Examples in the prompt may have the policy's role too.
        sampled = ["finish_reason" in item or bool(item.get("trainable")) for item in said or flat]
        prompt, response = sides(messages, sampled.index(True) if True in sampled else None)
        metrics = numbers_in(record.pop("metrics"))
        tokens = (at(exchange, "response", "usage", "completion_tokens") for exchange in exchanges)
        row = Row(
            logged_group_id=self._group(identifier(record.pop("group_index"))),
            task_id=identifier(at(record, "metadata", "scenario_id")),
            prompt=prompt,
            response=response,
            reward=self.reward(record.pop("reward", None), "reward"),
            finish_reason=finish_reason(choices[-1].get("finish_reason")) if choices else None,
            response_tokens=summed(tokens),
            policy_version=count_or_none(at(whole, "initial_policy_version")),
            components=metrics,
            extra=without(record, "format_version", "group_json"),
        )
        return [row]

    def _group(self, index: str | None) -> str | None:
        """Every file numbers its groups from 0, and a step may have several evaluations."""
        folder = PurePath(self.layout.name).parent.name
        return index if index is None or folder in ("", "train", "val") else f"{folder}/{index}"


def _from_choice(item: Record) -> Record:
    message = item.get("message") if "finish_reason" in item else item
    return message if isinstance(message, dict) else {"role": "assistant", "content": ""}


def _exchanges(trajectory: Any) -> list[Record]:
    """The model calls of a trajectory, under whichever API, in the order in which they began."""
    by_api = at(trajectory, "exchanges")
    lists = by_api.values() if isinstance(by_api, dict) else ()
    calls = [call for calls in lists for call in objects(calls)]
    return sorted(calls, key=lambda call: str(call.get("start_time")))


def _history(exchange: Record) -> list[Record]:
    """A call's request and its answer, as messages."""
    request, response = exchange.get("request"), exchange.get("response")
    system = at(request, "system") or at(request, "instructions")
    asked = at(request, "messages") or at(request, "input") or at(request, "prompt")
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": "user", "content": asked}] if isinstance(asked, str) else objects(asked)
    if choices := objects(at(response, "choices")):
        answer = {"role": "assistant", "content": choices[0].get("text")}
        return messages + (objects([choices[0].get("message")]) or [answer])
    if content := at(response, "content"):
        return [*messages, {"role": "assistant", "content": content}]
    return messages + objects(at(response, "output"))
