"""Choose the few groups whose text the report embeds, and mark their phrases and answers."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from markupsafe import Markup
from msgspec.structs import asdict

from rlgroup_frames._queries import Catalog, groups
from rlgroup_frames._queries.curves import Scope
from rlgroup_frames._queries.examples import add_answers, add_phrases, spread_groups
from rlgroup_frames._queries.groups import Row
from rlgroup_frames._report import sentences
from rlgroup_frames._report.result import Result
from rlgroup_frames._transforms.frames import GROUP_KEY
from rlgroup_frames._words import around, spelled_out

_MOST_CITED, _MOST_MARKS = 36, 20
_OPENS = {kind: Markup(f'<mark class="{kind}">') for kind in ("phrase", "answer")}
_CLOSES = Markup("</mark>")
# A check, and the position of one of its examples.
Citation = tuple[str, int]


@dataclass
class Sample:
    group: groups.LoadedGroup
    citations: list[Citation] = field(default_factory=list)
    # The rollouts that those point to.
    cited_rollouts: list[str] = field(default_factory=list)


def samples(data: Catalog, result: Result, scopes: list[Scope]) -> list[Sample]:
    """The groups that findings cite, and then some spread over the steps of these scopes."""
    cited = list(_cited(data, result))
    wanted = {
        _key(facts): facts for facts in [*(c[2] for c in cited), *spread_groups(data, scopes)]
    }
    loaded = groups.load(data, list(wanted.values()))
    found = {key: Sample(group) for key, group in zip(wanted, loaded, strict=True)}
    for citation, rollout, facts in cited:
        found[_key(facts)].citations.append(citation)
        found[_key(facts)].cited_rollouts += [rollout] if rollout else []
    if loaded:
        add_answers(data, loaded)
        taught = {run.run_id: [x.name for x in run.outline.taught] for run in result.runs}
        add_phrases(data, [row for group in loaded for row in group.rollouts], taught)
    return list(found.values())


def marked(row: Row, most_chars: int) -> Markup:
    """A rollout's response, escaped, with its phrases and its final answer marked."""
    phrases = row.get("marks", [])
    text = spelled_out(around(sentences.response(row), phrases, most_chars))
    spans = [
        (*span, "phrase") for phrase in phrases for span in _occurrences(phrase, text)[:_MOST_MARKS]
    ]
    if answer := row.get("answer"):
        spans += [(*span, "answer") for span in _occurrences(answer, text)[-1:]]
    parts, done = list[str](), 0
    for start, end, kind in sorted(spans):
        if start >= done:
            parts += [text[done:start], _OPENS[kind], text[start:end], _CLOSES]
            done = end
    return Markup().join([*parts, text[done:]])


def _occurrences(words: str, text: str) -> list[tuple[int, int]]:
    """Where the words start and end, other than inside a longer word or number."""
    words, found = spelled_out(words), []
    start = text.find(words)
    while start >= 0:
        end = start + len(words)
        edges = (text[start - 1 : start + 1] if start else "", text[end - 1 : end + 1])
        if any(len(pair) == 2 and pair.isascii() and pair.isalnum() for pair in edges):
            start = text.find(words, start + 1)
        else:
            found.append((start, end))
            start = text.find(words, end)
    return found


def _key(facts: Row) -> tuple[object, ...]:
    return tuple(facts[name] for name in [*GROUP_KEY, "source_file", "source_line"])


def _cited(data: Catalog, result: Result) -> Iterator[tuple[Citation, str | None, Row]]:
    """First examples have priority."""
    examples = [(n, c.name, row) for c in result.checks for n, row in enumerate(c.examples)]
    for n, name, row in sorted(examples, key=lambda item: item[0])[:_MOST_CITED]:
        if facts := groups.containing(data, asdict(row)):
            yield (name, n), row.rollout_id, facts
