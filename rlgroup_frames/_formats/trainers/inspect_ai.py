"""Inspect's evaluation logs. A `.eval` archive arrives here in the shape of the JSON log."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from msgspec.structs import replace

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.conversations import objects, sides, without
from rlgroup_frames._formats.messages import opening, text
from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.places import Place
from rlgroup_frames._formats.values import (
    BadRecord,
    as_json,
    count_or_none,
    finish_reason,
    identifier,
    key,
    number,
    plain,
)
from rlgroup_frames._io.records import Record, Unreadable
from rlgroup_frames.schema._quirks import Quirk

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_TAKEN = ("id", "uuid", "input", "target", "messages", "output", "attachments")
# These tell the conversation again, call by call.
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
        # The file's name holds the task's, in which `train` or `step_2` says nothing of the run.
        return Place(path.parent, None, None)

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        if not (samples := objects(sample[0].get("samples"))):
            raise Unreadable("an Inspect log without samples")
        scores = _scores(samples[0])
        if len(scores) > 1 and "reward" not in layout.fields:
            return replace(layout, guessed={"reward": _main(sample[0], scores) or "scores"})
        return layout

    def parse(self, record: Record) -> Sequence[Row]:
        if not isinstance(record.get("eval"), dict):
            raise BadRecord("not an Inspect log: it lacks eval")
        return [self._row(record, sample) for sample in objects(record.get("samples"))]

    def _row(self, log: Record, sample: Record) -> Row:
        about, scores = log["eval"], _scores(sample)
        messages = [
            _resolved(m, sample.get("attachments")) for m in objects(sample.get("messages"))
        ]
        # Examples in the input may have the policy's role too.
        given = max(
            (n + 1 for n, m in enumerate(messages) if m.get("source") == "input"), default=0
        )
        prompt, response = sides(messages, given + opening(messages[given:]))
        asked = text(sample.get("input"), "user")
        usage = at(sample, "output", "usage")
        if sum(message.get("role") == "assistant" for message in messages[given:]) > 1:
            usage = at(sample, "model_usage", str(about.get("model")))
        # One task may be evaluated many times, so the start of the log's id ends the run's name.
        log_id = str(about.get("eval_id") or about.get("task_id"))[:6]
        return Row(
            run_id=f"{about.get('task')}/{about.get('model')}/{log_id}",
            rollout_id=f"{sample.get('id')}_epoch_{sample.get('epoch')}",
            task_id=identifier(sample.get("id")),
            prompt=prompt or asked,
            # A solver may word or shuffle the same input anew in each epoch.
            prompt_key=key(as_json([asked, sample.get("choices")])) if asked else None,
            response=response or text(at(sample, "output", "completion") or None, "assistant"),
            reward=self.reward(scores.get(_main(log, scores) or ""), "score"),
            status="error" if sample.get("error") else "ok",
            finish_reason=_ending(sample),
            data_source=identifier(about.get("task")),
            reference=plain(sample.get("target") or None),
            response_tokens=count_or_none(at(usage, "output_tokens")),
            components=scores
            if len(scores) > 1 or len(objects(about.get("scorers"))) > 1
            else None,
            extra=without(sample, *_TAKEN, *_EVENTS),
        )


def _scores(sample: Record) -> dict[str, float | None]:
    """By scorer. A score that is an object gives one for each of its fields."""
    scores, found = sample.get("scores"), dict[str, float | None]()
    for scorer, score in scores.items() if isinstance(scores, dict) else ():
        value = at(score, "value")
        if isinstance(value, dict):
            found |= {f"{scorer}/{name}": _as_number(part) for name, part in value.items()}
        else:
            found[scorer] = _as_number(value)
    return found


def _as_number(value: Any) -> float | None:
    """None for a label of the task's own, and for NaN, by which Inspect marks a sample unscored."""
    try:
        found = number(_GRADES.get(value, value) if isinstance(value, str) else value, "score")
    except BadRecord:
        return None
    return found if found == found else None


def _main(log: Record, scores: dict[str, float | None]) -> str | None:
    """The first score of the task's first scorer. No other stands in where that one gave none."""
    scorers = objects(at(log, "eval", "scorers"))
    declared = [str(scorer.get("name")).rpartition("/")[2] for scorer in scorers]
    by_scorer = {name.partition("/")[0]: name for name in reversed(scores)}
    if by_scorer.keys() & declared:
        return by_scorer.get(declared[0])
    return next(iter(scores), None)


def _ending(sample: Record) -> str | None:
    if limit := at(sample, "limit", "type"):
        return "length" if limit in ("token", "context") else f"{limit}_limit"
    choices = objects(at(sample, "output", "choices"))
    reason = choices[0].get("stop_reason") if choices else None
    return "length" if reason == "model_length" else finish_reason(reason)


def _resolved(message: Record, attachments: Any) -> Record:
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
