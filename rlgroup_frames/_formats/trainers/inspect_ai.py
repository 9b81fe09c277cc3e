"""Inspect's evaluation logs. A `.eval` archive arrives here in the shape of the JSON log."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from msgspec.structs import replace

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.conversations import omit, pick_objects, split_conversation
from rlgroup_frames._formats.messages import count_prompt_messages, to_text
from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.places import Place
from rlgroup_frames._formats.values import (
    BadRecord,
    as_json,
    hash_text,
    to_count,
    to_finish_reason,
    to_id,
    to_number,
    to_string,
)
from rlgroup_frames._io.records import Record, Unreadable
from rlgroup_frames.schema._quirks import Quirk

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_TAKEN = ("id", "uuid", "input", "target", "messages", "output", "attachments")
# These fields repeat the conversation, call by call.
_EVENTS = ("events", "events_data", "timelines", "transcript", "error_retries")


class Inspect(Format):
    name = "inspect"
    quirks = (Quirk.EVALUATION,)

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        about = record.get("eval")
        return isinstance(about, dict) and about.keys() >= {"task", "task_id", "model", "created"}

    @classmethod
    def place(cls, path: PurePath) -> Place:
        # The file is named for the task, so `train` or `step_2` in it is not a split or a step.
        return Place(path.parent, None, None)

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        if not (samples := pick_objects(sample[0].get("samples"))):
            raise Unreadable("an Inspect log without samples")
        scores = _read_scores(samples[0])
        if len(scores) > 1 and "reward" not in layout.fields:
            return replace(layout, guessed={"reward": _choose_score(sample[0], scores) or "scores"})
        return layout

    def parse(self, record: Record) -> Sequence[Row]:
        if not isinstance(record.get("eval"), dict):
            raise BadRecord("not an Inspect log: it lacks eval")
        return [self._make_row(record, sample) for sample in pick_objects(record.get("samples"))]

    def _make_row(self, log: Record, sample: Record) -> Row:
        about, scores = log["eval"], _read_scores(sample)
        messages = [
            _resolve_content(m, sample.get("attachments"))
            for m in pick_objects(sample.get("messages"))
        ]
        # Few-shot examples in the input also have the assistant's role.
        given = max(
            (n + 1 for n, m in enumerate(messages) if m.get("source") == "input"), default=0
        )
        prompt, response = split_conversation(
            messages, given + count_prompt_messages(messages[given:])
        )
        asked = to_text(sample.get("input"), "user")
        usage = at(sample, "output", "usage")
        if sum(message.get("role") == "assistant" for message in messages[given:]) > 1:
            usage = at(sample, "model_usage", str(about.get("model")))
        # One task may be evaluated many times, so the start of the log's id ends the run's name.
        log_id = str(about.get("eval_id") or about.get("task_id"))[:6]
        return Row(
            run_id=f"{about.get('task')}/{about.get('model')}/{log_id}",
            rollout_id=f"{sample.get('id')}_epoch_{sample.get('epoch')}",
            task_id=to_id(sample.get("id")),
            prompt=prompt or asked,
            # A solver may reword or shuffle the same input in each epoch.
            prompt_key=hash_text(as_json([asked, sample.get("choices")])) if asked else None,
            response=response or to_text(at(sample, "output", "completion") or None, "assistant"),
            reward=self.reward(scores.get(_choose_score(log, scores) or ""), "score"),
            status="error" if sample.get("error") else "ok",
            finish_reason=_read_finish_reason(sample),
            data_source=to_id(about.get("task")),
            reference=to_string(sample.get("target") or None),
            response_tokens=to_count(at(usage, "output_tokens")),
            components=scores
            if len(scores) > 1 or len(pick_objects(about.get("scorers"))) > 1
            else None,
            extra=omit(sample, *_TAKEN, *_EVENTS),
        )


def _read_scores(sample: Record) -> dict[str, float | None]:
    """A sample's scores by scorer. A score that is an object gives one for each of its fields."""
    scores, found = sample.get("scores"), dict[str, float | None]()
    for scorer, score in scores.items() if isinstance(scores, dict) else ():
        value = at(score, "value")
        if isinstance(value, dict):
            found |= {f"{scorer}/{name}": _as_number(part) for name, part in value.items()}
        else:
            found[scorer] = _as_number(value)
    return found


def _as_number(value: Any) -> float | None:
    """A score as a number. None for a custom label, and for NaN, which means unscored."""
    try:
        found = to_number(_GRADES.get(value, value) if isinstance(value, str) else value, "score")
    except BadRecord:
        return None
    return found if found == found else None


def _choose_score(log: Record, scores: dict[str, float | None]) -> str | None:
    """The name of the first scorer's first score. None if that scorer gave no score."""
    scorers = pick_objects(at(log, "eval", "scorers"))
    declared = [str(scorer.get("name")).rpartition("/")[2] for scorer in scorers]
    by_scorer = {name.partition("/")[0]: name for name in reversed(scores)}
    if by_scorer.keys() & declared:
        return by_scorer.get(declared[0])
    return next(iter(scores), None)


def _read_finish_reason(sample: Record) -> str | None:
    if limit := at(sample, "limit", "type"):
        return "length" if limit in ("token", "context") else f"{limit}_limit"
    choices = pick_objects(at(sample, "output", "choices"))
    reason = choices[0].get("stop_reason") if choices else None
    return "length" if reason == "model_length" else to_finish_reason(reason)


def _resolve_content(message: Record, attachments: Any) -> Record:
    """A message whose reasoning, attached text and tool error are all in its content."""
    content = message.get("content") or at(message, "error", "message") or ""
    parts = []
    for part in content if isinstance(content, list) else [content]:
        if at(part, "redacted"):
            part = at(part, "summary") or ""
        said = at(part, "reasoning") or at(part, "text") or part
        if isinstance(said, str) and said.startswith("attachment://"):
            said = at(attachments, said.removeprefix("attachment://")) or said
        parts.append(said)
    return message | {"content": parts}
