"""prime-rl's episodes, in either of its layouts.

In the newer one, `monitors/file/traces/stream/` has each episode once, and `annotations/` beside it
says which step trained on it. In the older one, `rollouts/step_{N}/{train,eval}/all/traces.jsonl`
has every episode, and `effective/` repeats those that the step trained on.

From version 0.4, verifiers writes its evaluations as the same episodes.
"""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from msgspec.structs import replace

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.components import pick_numbers
from rlgroup_frames._formats.conversations import omit
from rlgroup_frames._formats.messages import to_text
from rlgroup_frames._formats.nested import at, to_list
from rlgroup_frames._formats.places import Place
from rlgroup_frames._formats.tokens import starts_twice
from rlgroup_frames._formats.trainers.prime_tokens import read_branch, read_trace
from rlgroup_frames._formats.values import (
    BadRecord,
    to_count,
    to_finish_reason,
    to_id,
    to_integer,
    to_number,
    to_split,
    to_string,
)
from rlgroup_frames._io.records import Record, Skip, Unreadable
from rlgroup_frames.schema._quirks import Quirk

_STREAM = re.compile(
    r"(?:(?:^|/)monitors/file/traces)?(?:^|/)"
    r"(?:stream(?:/\d+)?|annotations/[^/]+(?:/\d+)?)\.jsonl[^/]*$"
)
_INDEX = re.compile(r"/(stream|annotations/[^/]+)\.index\.jsonl[^/]*$")
_LIVE = re.compile(r"/monitors/file/traces/live/")
_TOKEN_EXPORT = re.compile(r"/token_exports/step_\d+/rank_\d+\.jsonl[^/]*$")
_INDEX_REASON = "prime-rl's index, which repeats its stream"
# The stop conditions that verifiers counts as truncation.
_LIMITS = (
    "max_turns",
    "max_input_tokens",
    "max_output_tokens",
    "max_total_tokens",
    "compaction_failed",
)


class PrimeRl(Format):
    name = "prime-rl"
    estimator = "prime-rl/grpo"
    folders = "all|effective"
    quirks = (Quirk.CROSSES_STEPS,)

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        episode = isinstance(record.get("traces"), list) and bool(record.keys() & {"env", "task"})
        return episode or cls.is_update(record) or _is_index(record)

    @classmethod
    def is_update(cls, record: Record) -> bool:
        indexed = record.keys() >= {"chunk", "offset"}
        full = record.keys() >= {"version", "branches"}
        return record.keys() >= {"trace_id", "info"} and (full or indexed)

    @classmethod
    def side_file(cls, path: PurePath) -> str | None:
        if _LIVE.search(path.as_posix()):
            return "prime-rl's view of unfinished episodes, which its stream repeats"
        if _TOKEN_EXPORT.search(path.as_posix()):
            return "prime-rl's export of tokens, which names no episode"
        return _INDEX_REASON if _INDEX.search(path.as_posix()) else None

    @classmethod
    def place(cls, path: PurePath) -> Place:
        if found := _STREAM.search(path.as_posix()):
            return Place(path.parents[len(found[0].strip("/").split("/")) - 1], None, None)
        return super().place(path)

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        if reason := _INDEX_REASON if _is_index(sample[0]) else cls.side_file(path):
            raise Unreadable(reason)
        layout = replace(layout, awaits_tokens=bool(_STREAM.search(path.as_posix())))
        return replace(layout, updates=True, fields={}) if cls.is_update(sample[0]) else layout

    def parse(self, record: Record) -> Sequence[Row] | Skip:
        if self.layout.updates:
            return _parse_update(record)
        if not record.keys() & {"traces", "task"}:
            raise BadRecord("not a prime-rl episode: it lacks traces and task")
        every = [t for t in to_list(record.get("traces"), "traces") if isinstance(t, dict)]
        traces = [t for t in every if at(t, "agent", "trainable") is not False] or every or [{}]
        episode, work = to_id(record.get("id")), at(record, "run", "work")
        # Annotations refer to a rollout by the id of its trace.
        in_stream = bool(_STREAM.search(self.layout.name))
        rows = []
        for n, trace in enumerate(traces):
            failed = record.get("ok") is False or trace.get("ok") is False
            parts = trace["rewards"] if isinstance(trace.get("rewards"), dict) else {}
            scores = {name: _read_number(part, "score", part) for name, part in parts.items()}
            terms = [
                (scores[name], _read_number(part, "weight", 1.0)) for name, part in parts.items()
            ]
            products = [s * w for s, w in terms if s is not None and w is not None]
            row = Row(
                split=to_split(at(work, "type") or at(record, "run", "type")),
                # Prefer the folder's step, which used the episode. `work` has the step that
                # requested it.
                step=to_count(at(work, "step")) if self.layout.step is None else None,
                logged_group_id=to_id(at(record, "group", "id")),
                rollout_id=f"{episode}/{n}" if episode and len(traces) > 1 else episode,
                task_id=to_id(at(record, "task", "key")),
                reward=self.reward(sum(products) if products else None, "rewards"),
                status="error" if failed else "ok",
                finish_reason=_read_finish_reason(trace),
                data_source=to_id(at(record, "env", "name") or at(record, "env", "id")),
                reference=to_string(at(record, "task", "data", "answer")),
                response_tokens=to_count(trace.get("num_output_tokens")),
                policy_version=to_count(at(work, "policy", "start")),
                masked=failed or PurePath(self.layout.name).parent.name == "all",
                components=pick_numbers(trace.get("metrics")) | scores,
                extra=omit(record, "id", "traces", "group", "ok")
                | {name: trace.get(name) for name in ("info", "stop_condition")},
            )
            if in_stream and (trace_id := to_id(trace.get("id"))):
                row.rollout_id, row.extra["episode_id"] = trace_id, episode
            _read_nodes(row, [n for n in to_list(trace.get("nodes"), "nodes") if n])
            rows.append(row)
        return rows


def _is_index(record: Record) -> bool:
    return record.keys() >= {"trace_ids", "offset", "num_errors"}


def _parse_update(record: Record) -> Sequence[Row] | Skip:
    trace_id, effective = to_id(record.get("trace_id")), at(record, "info", "effective")
    if trace_id is None:
        raise BadRecord("not a prime-rl annotation: it lacks trace_id")
    row = Row(
        rollout_id=trace_id,
        step=to_integer(at(record, "info", "ship", "step"), "info.ship.step"),
        logged_advantage=to_number(at(record, "info", "advantage"), "info.advantage"),
        masked=not effective if isinstance(effective, bool) else None,
    )
    branches = filter(None, map(read_branch, to_list(record.get("branches"), "branches")))
    rows = [Row(rollout_id=trace_id, token_lists=lists) for lists in branches]
    if (row.step, row.logged_advantage, row.masked) != (None, None, None):
        rows.append(row)
    return rows or Skip("annotation without a step or an advantage")


def _read_finish_reason(trace: Record) -> str | None:
    if trace.get("stop_condition") in _LIMITS:
        return "length"
    good = [call for call in to_list(trace.get("calls"), "calls") if at(call, "error") is None]
    return to_finish_reason(at(good[-1], "finish_reason")) if good else None


def _read_number(part: Any, name: str, default: Any) -> float | None:
    return to_number(part.get(name, default) if isinstance(part, dict) else default, f"a {name}")


def _read_nodes(row: Row, nodes: list[Any]) -> None:
    if not nodes:
        return
    cut = next((n for n, node in enumerate(nodes) if at(node, "sampled")), len(nodes))
    messages = [at(node, "message") for node in nodes]
    row.prompt, row.response = to_text(messages[:cut], "user"), to_text(messages[cut:], "assistant")
    tokens = [to_list(at(node, "token_ids"), "token_ids") for node in nodes]
    if any(tokens):
        trained = [to_list(at(node, "mask"), "mask").count(True) for node in nodes]
        row.prompt_tokens, row.double_start = sum(map(len, tokens[:cut])), starts_twice(tokens[0])
        row.prompt_loss_tokens, row.response_tokens = sum(trained[:cut]), sum(trained[cut:])
        row.token_lists = read_trace(nodes, tokens, cut)
    values = (to_list(at(node, "advantages"), "advantages") for node in nodes[cut:])
    row.logged_advantage = to_number(next((v[0] for v in values if v), None), "advantages")
