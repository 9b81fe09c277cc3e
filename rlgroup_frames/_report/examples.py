"""Choose the few groups whose text the report embeds, and mark their phrases and answers."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl
from markupsafe import Markup
from msgspec.structs import asdict

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._queries import groups
from rlgroup_frames._queries.groups import Row
from rlgroup_frames._report import sentences
from rlgroup_frames._report.result import Result
from rlgroup_frames._report.timeline import Scope
from rlgroup_frames._transforms.frames import GROUP_KEY, IDENTITY, SOURCE_KEY
from rlgroup_frames._words import around, spelled_out

_MOST_CITED, _MOST_SPREAD, _MOST_MARKS = 36, 100, 20
# Reading a step's text costs as much as the step is large, so a large log gives fewer steps.
_MOST_STEPS, _FEWEST_STEPS, _ROLLOUTS_TO_READ = 30, 6, 100_000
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
    wanted = {_key(facts): facts for facts in [*(c[2] for c in cited), *_spread(data, scopes)]}
    loaded = groups.load(data, list(wanted.values()))
    found = {key: Sample(group) for key, group in zip(wanted, loaded, strict=True)}
    for citation, rollout, facts in cited:
        found[_key(facts)].citations.append(citation)
        found[_key(facts)].cited_rollouts += [rollout] if rollout else []
    if loaded:
        _add_answers(data, loaded)
        _add_phrases(data, result, [row for group in loaded for row in group.rollouts])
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


def _spread(data: Catalog, scopes: list[Scope]) -> list[Row]:
    """In evenly spaced steps and beside changes, each source's group of most varied rewards."""
    runs = list(dict.fromkeys(run for run, _ in scopes))
    steps = data.frame("steps").filter(pl.col("run_id").is_in(runs))
    if steps.is_empty():
        return []
    affordable = _ROLLOUTS_TO_READ * len(steps) // int(steps["n_rollouts"].sum())
    per_run = min(_MOST_STEPS, max(_FEWEST_STEPS, affordable) // len(runs))
    per_run = max(1, min(per_run, _MOST_SPREAD // len(scopes)))
    changes = data.frame("changes").select("run_id", "step").rows_by_key("run_id")
    chosen = []
    for (run,), own in steps.group_by("run_id", maintain_order=True):
        known = own["step"].unique().sort().to_list()
        last = len(known) - 1
        places = {last - n * last // max(1, per_run - 1) for n in range(per_run)}
        for (step,) in list(dict.fromkeys(changes.get(run, [])))[: per_run // 3]:
            places |= {max(0, known.index(step) - 1), known.index(step)} if step in known else set()
        chosen += [(run, known[place]) for place in sorted(places)]
    schema = {"run_id": pl.String, "step": pl.Int64}
    wanted = pl.LazyFrame(chosen[: max(2 * _FEWEST_STEPS, affordable)], schema, orient="row")
    variety = pl.col("reward_std").fill_nan(None).fill_null(-1)
    return (
        data["group_facts"]
        .join(wanted, ["run_id", "step"], "semi", nulls_equal=True)
        .sort(-variety, *GROUP_KEY, "source_file", "source_line")
        .unique([*SOURCE_KEY, "split", "step"], keep="first", maintain_order=True)
        # Where there are too many, every step keeps some.
        .sort(pl.int_range(pl.len()).over("run_id", "step"), maintain_order=True)
        .head(_MOST_SPREAD)
        .collect()
        .to_dicts()
    )


def _add_answers(data: Catalog, loaded: list[groups.LoadedGroup]) -> None:
    rows = [row for group in loaded for row in group.rollouts]
    ids = pl.Series([row["rollout_id"] for row in rows], dtype=pl.String)
    answers = (
        data.scan("answers", [group.facts["step"] for group in loaded])
        .filter(pl.col("rollout_id").is_in(ids.implode()))
        .select(*IDENTITY, "answer", "matches_reference")
        .collect()
        .rows_by_key(IDENTITY, named=True, unique=True)
    )
    for row in rows:
        row.update(answers.get(tuple(row[name] for name in IDENTITY), {}))


def _add_phrases(data: Catalog, result: Result, rows: list[Row]) -> None:
    """Mark a run's suspect phrases and the user's patterns, or else what its story names."""
    behaviors = data.frame("behaviors").drop_nulls("pattern").sort("rank")
    for run in result.runs:
        if not (own := [row for row in rows if row["run_id"] == run.run_id]):
            continue
        known = behaviors.filter(run_id=run.run_id)
        chosen = known.filter(pl.col("is_suspect") | (pl.col("kind") == "pattern"))
        if chosen.is_empty():
            chosen = known.filter(pl.col("name").is_in([x.name for x in run.outline.taught]))
        responses = pl.Series([row["response"] or "" for row in own])
        for pattern in chosen["pattern"].unique(maintain_order=True).head(_MOST_MARKS):
            matches = responses.str.extract_all(pattern).list.unique(maintain_order=True)
            for row, words in zip(own, matches.list.head(_MOST_MARKS).to_list(), strict=True):
                row.setdefault("marks", []).extend(filter(None, words))
