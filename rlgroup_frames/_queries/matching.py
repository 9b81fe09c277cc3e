"""Match each row of a dataset to its logged prompt. Texts must be equal, not just overlap."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl
import xxhash

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats.messages import get_role
from rlgroup_frames._formats.nested import from_json, parse_object
from rlgroup_frames._queries.questions import cut, extract_question, list_cuts, strip_template

_ID = re.compile(r"(?i)(?:^|[._ ])(?:u?u?id|idx|index)$|(?-i:[a-z]Id$)|^(?:qid|task|task_name)$")
_QUESTION = re.compile(r"(?i)prompt|messages|conversation|question|problem|query|instruction|input")
# Rows with one question are different tasks if they differ in one of these.
_TASK = re.compile(r"(?i)ground_truth|answer|reference|label|target|solution|image|video|audio")
# A system message is looked for in at most this many prompts with one question.
_MOST_ALIKE = 50
_SCHEMA: dict[str, Any] = {
    "row": pl.Int64,
    **dict.fromkeys(["match", "matched_on", "decision", "reason", "question"], pl.String),
}


class _Text(NamedTuple):
    """A prompt's words. `whole` includes its system message, and `question` does not."""

    whole: str
    question: str


@dataclass
class _Row:
    ids: dict[str, str]
    texts: dict[str, _Text]
    source: str | None
    task: int


@dataclass(eq=False)
class _Prompt:
    source: str | None
    task_id: str | None
    whole: str
    decision: str
    reason: str


class _Log:
    """An index of the logged prompts by id and by text. The source None matches any source."""

    def __init__(self, decided: pl.DataFrame) -> None:
        self.sources = set(decided["data_source"].drop_nulls())
        self._index: dict[tuple[str, str | None, str], list[_Prompt]] = defaultdict(list)
        self._questions: dict[str | None, list[tuple[str, _Prompt]]] = defaultdict(list)
        names = ["data_source", "task_id", "prompt", "decision", "reason"]
        for source, task_id, text, decision, reason in decided.select(names).iter_rows():
            prompt = _Prompt(
                source, task_id, _normalize(strip_template(text or "")), decision, reason
            )
            self._add("id", task_id, prompt)
            self._add("whole", prompt.whole, prompt)
            if text:
                self._questions[source].append((extract_question(text), prompt))

    def learn_questions(self, texts: Iterable[_Text]) -> None:
        """Strip each source's shared instructions, in the way that matches the most questions."""
        known = {text.question for text in texts}
        self._index = defaultdict(list, {k: v for k, v in self._index.items() if k[0] != "asked"})
        for prompts in self._questions.values():
            logged = [question for question, _ in prompts]
            hits = {
                way: sum(_normalize(cut(q, *way)) in known for q in logged)
                for way in list_cuts(logged)
            }
            best = max(hits, key=hits.__getitem__)
            for question, prompt in prompts:
                self._add("asked", _normalize(cut(question, *best)), prompt)

    def find(self, kind: str, key: str | None, row: _Row) -> list[_Prompt]:
        source = row.source if row.source in self.sources else None
        return self._index.get((kind, source, key or ""), [])

    def find_by_text(self, row: _Row, field: str | None) -> list[_Prompt]:
        if not (text := row.texts.get(field or "")):
            return []
        if found := self.find("whole", text.whole, row):
            return found
        found = self.find("asked", text.question, row)
        if len(found) > _MOST_ALIKE:
            return found
        system = text.whole.removesuffix(text.question).strip()
        # Some logs leave the system message out.
        return [p for p in found if system in p.whole or p.whole == text.question]

    def _add(self, kind: str, key: str | None, prompt: _Prompt) -> None:
        for source in {None, prompt.source} if key else ():
            self._index[kind, source, key or ""].append(prompt)


def match_dataset(decided: pl.DataFrame, records: Iterable[dict[str, Any]]) -> pl.DataFrame:
    """One row per record, with the decision on its prompt."""
    if len(decided) and not decided["task_id"].count() and not decided["prompt"].count():
        raise RlgroupError(
            "The log has neither task ids nor prompt texts to match a dataset on. Audit without "
            "--no-text, or map an id with --column task_id=FIELD."
        )
    log, rows = _Log(decided), [_parse_row(record) for record in records]
    text_field = _choose_text_field(log, rows)
    id_field = _choose_id_field(log, rows, text_field)
    found = [_find_candidates(log, row, id_field, text_field) for row in rows]
    # The distinct dataset tasks that match each logged prompt.
    claims = defaultdict(set)
    for row, (_, prompts) in zip(rows, found, strict=True):
        for prompt in prompts[:_MOST_ALIKE]:
            claims[prompt].add((row.task, row.texts.get(text_field or "")))

    def decide(row: _Row, field: str | None, prompts: list[_Prompt]) -> tuple[str | None, ...]:
        if not prompts:
            return "unmatched", None, "keep", "not in the log"
        if len(prompts) > _MOST_ALIKE or len({p.decision == "retire" for p in prompts}) > 1:
            doubt = "fits several logged prompts"
        elif not _has_question(row, text_field, prompts) and field == id_field:
            doubt = "its id is logged with another question"
        elif any(len(claims[prompt]) > 1 for prompt in prompts):
            doubt = "different rows fit the same logged prompt"
        else:
            return "matched", field, prompts[0].decision, prompts[0].reason
        return "ambiguous", field, "keep", doubt

    def preview(row: _Row) -> str | None:
        text = row.texts.get(text_field or "")
        return text.question.encode(errors="replace").decode() if text else None

    table = [(n, *decide(row, *found[n]), preview(row)) for n, row in enumerate(rows)]
    return pl.DataFrame(table, _SCHEMA, orient="row")


def _find_candidates(
    log: _Log, row: _Row, id_field: str | None, text_field: str | None
) -> tuple[str | None, list[_Prompt]]:
    """The field that a row is matched on, and the logged prompts that it matches."""
    if id_field not in row.ids:
        return text_field, log.find_by_text(row, text_field)
    if prompts := log.find("id", row.ids[id_field or ""], row):
        agreeing = [p for p in prompts[:_MOST_ALIKE] if _has_question(row, text_field, [p])]
        return id_field, (len(prompts) <= _MOST_ALIKE and agreeing) or prompts
    return text_field, [p for p in log.find_by_text(row, text_field)[:_MOST_ALIKE] if not p.task_id]


def _choose_text_field(log: _Log, rows: list[_Row]) -> str | None:
    """The field that matches the most logged prompts, or else one named like a question."""
    fields = list(dict.fromkeys(name for row in rows for name in row.texts))
    fields.sort(key=lambda name: (not _QUESTION.search(name), name not in ("prompt", "messages")))

    def count_matches(field: str) -> int:
        log.learn_questions(row.texts[field] for row in rows if field in row.texts)
        return len({found[0] for row in rows if (found := log.find_by_text(row, field))})

    best = max(fields, key=count_matches, default=None)
    return best if best and (count_matches(best) or _QUESTION.search(best)) else None


def _choose_id_field(log: _Log, rows: list[_Row], text_field: str | None) -> str | None:
    """The field with the most logged ids. Row numbers match by chance, so texts must agree too."""
    fields = list(dict.fromkeys(name for row in rows for name in row.ids))
    fields.sort(key=lambda name: ("task" not in name, name.endswith(("index", "idx"))))

    def count_matches(field: str) -> int:
        fitting, agreeing = set(), set()
        for row in rows:
            if prompts := log.find("id", row.ids.get(field), row)[:_MOST_ALIKE]:
                fitting.add(row.ids[field])
                if _has_question(row, text_field, prompts):
                    agreeing.add(row.ids[field])
        return len(agreeing) if 2 * len(agreeing) > len(fitting) else 0

    best = max(fields, key=count_matches, default=None)
    return best if best and count_matches(best) else None


def _has_question(row: _Row, field: str | None, prompts: list[_Prompt]) -> bool:
    """Whether one of the prompts contains the row's question. A missing text counts as yes."""
    text = row.texts.get(field or "")
    return not text or any(
        not p.whole or _space_words(text.question) in _space_words(p.whole) for p in prompts
    )


def _parse_row(record: dict[str, Any]) -> _Row:
    fields: dict[str, Any] = {}
    for name, value in record.items():
        inner = parse_object(value) if isinstance(value, str) and value[:1] == "{" else value
        if isinstance(inner, dict):
            fields |= {f"{name}.{key}": item for key, item in inner.items()}
        else:
            fields[name] = value
    ids = {
        name: str(value).removesuffix(".0") if isinstance(value, float) else str(value)
        for name, value in fields.items()
        if _ID.search(name) and isinstance(value, str | int | float) and value != ""
    }
    task = {name: fields[name] for name in sorted(fields) if _TASK.search(name)}
    texts = {
        name: text
        for name, value in fields.items()
        if name not in ids and (name not in task or _QUESTION.search(name))
        if (text := _parse_text(value)) and text.question
    }
    source = fields.get("data_source")
    digest = xxhash.xxh3_64_intdigest(ascii(task).encode())
    return _Row(ids, texts, None if source is None else str(source), digest)


def _parse_text(value: Any) -> _Text | None:
    """Read a plain text or chat messages, which a CSV file holds as JSON."""
    if isinstance(value, str) and value.startswith("[{"):
        value = from_json(value)
    if isinstance(value, str):
        return _Text(_normalize(strip_template(value)), _normalize(extract_question(value)))
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return None
    said = [(get_role(m), _read_content(m.get("content") or m.get("value"))) for m in value]
    # A final assistant message is a sample answer, not part of the prompt.
    if said and said[-1][0] == "assistant":
        said.pop()
    whole = "\n".join(text for _, text in said)
    question = "\n".join(text for role, text in said if role not in ("system", "developer"))
    return _Text(_normalize(strip_template(whole)), _normalize(strip_template(question)))


def _read_content(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def _normalize(text: str) -> str:
    """Normalize whitespace, and remove the placeholders for images, video and audio."""
    return " ".join(re.sub("<(?:image|video|audio)>", " ", text).split())


def _space_words(text: str) -> str:
    return " {} ".format(" ".join(re.findall(r"[A-Za-z0-9]+|\S", text)))
