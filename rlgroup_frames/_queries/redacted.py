"""Turn rollouts and calls into log records with the same numbers, but no text or ids."""

import json
from collections import defaultdict
from itertools import count
from typing import Any

import polars as pl

from rlgroup_frames._io.records import Record
from rlgroup_frames._tables.answers import NO_REFERENCE

_KEPT = ["split", "step", "reward", "logged_advantage", "status", "response_chars", "prompt_tokens"]
_KEPT += ["response_tokens", "n_turns", "foreign_loss_tokens", "policy_version", "logprob_error"]
_KEPT += ["logprob_shift", "prompt_loss_tokens", "masked", "double_start", "prediction_found"]
_RENAMED = {
    "group_id": ("group_id", "group"),
    "rollout_id": ("rollout_id", "rollout"),
    "task_id": ("task_id", "task"),
    "data_source": ("data_source", "source"),
    "prompt_key": ("prompt", "redacted prompt"),
    "reference_key": ("reference", "redacted reference"),
    "response_key": ("response_key", "response"),
}
_INVALID = {"missing": None, "empty": [], "not a list": "1", "nested": [[1]], "not integers": [1.5]}


def redact_rollouts(rows: pl.DataFrame) -> list[Record]:
    """Records in the format `table`. Equal texts and ids get equal placeholders."""
    numbers: dict[str, dict[str, int]] = defaultdict(dict)
    records = []
    for row in rows.iter_rows(named=True):
        record = {name: row[name] for name in _KEPT if row[name] is not None or name == "reward"}
        for column, (field, word) in _RENAMED.items():
            if row[column] is not None:
                known = numbers[column]
                record[field] = f"{word} {known.setdefault(row[column], len(known) + 1)}"
        if row["grouped_by"] == "prompt":
            record.pop("group_id", None)
            record.pop("task_id", None)
        if row["reference_key"] in NO_REFERENCE:
            record["reference"] = "None"
        if row["finish_reason"]:
            record["finish_reason"] = "length" if row["finish_reason"] == "length" else "stop"
        if row["components"]:
            record["components"] = json.loads(row["components"])
        records.append(record if "prompt" in record else record | {"prompt": None})
    return records


def redact_summary(rows: pl.DataFrame, figure: Record) -> tuple[list[Record], Record]:
    """A reported metric as a verifiers log: its values as results, and its mean as metadata."""
    groups = rows["group_id"].rank("dense").fill_null(0)
    values = rows["reward"].to_list()
    if figure["name"] != "reward":
        values = [json.loads(text or "{}").get(figure["name"]) for text in rows["components"]]
    message = [{"role": "user", "content": "redacted"}]
    records = [
        {
            "example_id": group,
            "prompt": message,
            "completion": "redacted",
            "reward": value,
            "task": "redacted",
        }
        for group, value in zip(groups, values, strict=True)
    ]
    return records, {"avg_reward": figure["reported"]}


def redact_calls(calls: pl.DataFrame) -> list[Record]:
    """One rollout's calls, with made-up tokens that repeat and extend as the real ones did."""
    fresh = count(100)
    prompts: dict[str, list[int]] = {}
    histories: dict[str, list[int]] = {}
    events = []
    for call in calls.filter("read").iter_rows(named=True):
        key, size = call["prompt_key"], call["response_tokens"] or 0
        response = [next(fresh) for _ in range(min(size, 3))]
        history = histories.get(call["previous_key"], [])
        if call["prefix_break"] is not None:
            history = history[: min(call["prefix_break"], len(history) - 1)]
        prompt: Any = _INVALID.get(call["key_problem"])
        if key:
            prompt = prompts.setdefault(key, [*history, next(fresh), next(fresh)])
            histories[key] = prompt + response if call["trainable"] else histories.get(key, [])
        body: Record = {"prompt_token_ids": prompt, "choices": [{"token_ids": response}]}
        if call["reported_tokens"] is not None:
            body["usage"] = {
                "completion_tokens": len(response) + abs(call["reported_tokens"] - size)
            }
        data = {"response": body, "status": call["status"], "http_status": call["http_status"]}
        events.append(("model_request", data))
    events.append(("reward", {"value": 1.0}))
    return [
        {"event_type": kind, "rollout_id": "rollout 1", "attempt_id": "0", "data": data}
        for kind, data in events
    ]
