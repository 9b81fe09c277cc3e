"""Load a lead's example groups, and the words to highlight in their text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl
from msgspec.structs import asdict

from rlgroup_frames._checks.results import Example
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._queries import groups
from rlgroup_frames._queries.groups import LoadedGroup, Row
from rlgroup_frames._transforms.frames import GROUP_KEY, IDENTITY, PLACE

_MOST_PHRASES = 20


@dataclass
class Case:
    """A lead's examples from one group, or a single example that is in no group."""

    examples: list[Example]
    # The group's row of `group_facts`.
    facts: Row | None

    @property
    def cited(self) -> list[str]:
        return [row.rollout_id for row in self.examples if row.rollout_id]

    @property
    def stands_for_step(self) -> bool:
        """Whether the evidence is a whole step, of which this group is a typical one."""
        return self.facts is not None and not (self.cited or self.examples[0].group_id)


def find_cases(data: Catalog, lead: Lead) -> list[Case]:
    """A lead's examples, without any from outside its data source and split."""
    cases: dict[object, Case] = {}
    place = {"data_source": lead.data_source, "split": lead.split}
    for row in lead.examples:
        facts = groups.find_containing(data, asdict(row)) or _find_typical(data, lead, row)
        if facts is None:
            cases[row] = Case([row], None)
        elif all(value in (None, facts[name]) for name, value in place.items()):
            key = tuple(facts[name] for name in [*GROUP_KEY, *PLACE])
            cases.setdefault(key, Case([], facts)).examples.append(row)
    return list(cases.values())


def _find_typical(data: Catalog, lead: Lead, row: Example) -> Row | None:
    """For evidence about a whole step, the group whose reward is nearest the step's mean.

    If the step has no group from the lead's data source, the next step that has one is used.
    """
    if row.step is None or row.group_id or row.rollout_id:
        return None
    found = data["group_facts"].filter(run_id=row.run_id or lead.run_id or "")
    split, source = row.split or lead.split, row.data_source or lead.data_source
    found = found.filter(split=split) if split else found
    found = found.filter(data_source=source) if source else found
    step = found.filter(pl.col("step") >= row.step).select(pl.col("step").min()).collect().item()
    if step is None:
        return None
    distance = (pl.col("reward_mean") - pl.col("reward_mean").mean()).abs()
    ordered = found.filter(step=step).collect().sort(distance, *GROUP_KEY, *PLACE, nulls_last=True)
    return ordered.row(0, named=True)


def load_marked(
    data: Catalog, wanted: Sequence[Row], learned: Mapping[str, list[str]]
) -> list[LoadedGroup]:
    """Groups with their answers, behaviors and phrases. `learned` is as for `_add_phrases`."""
    loaded = [groups.add_marks(data, group) for group in groups.load(data, wanted)]
    if loaded:
        _add_answers(data, loaded)
        _add_phrases(data, [row for group in loaded for row in group.rollouts], learned)
    return loaded


def _add_answers(data: Catalog, loaded: list[LoadedGroup]) -> None:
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


def _add_phrases(data: Catalog, rows: list[Row], learned: Mapping[str, list[str]]) -> None:
    """Highlight suspect phrases and the user's patterns, or else the run's `learned` behaviors."""
    behaviors = data.frame("behaviors").drop_nulls("pattern").sort("rank")
    for run, names in learned.items():
        if not (own := [row for row in rows if row["run_id"] == run]):
            continue
        known = behaviors.filter(run_id=run)
        chosen = known.filter(pl.col("is_suspect") | (pl.col("kind") == "pattern"))
        if chosen.is_empty():
            chosen = known.filter(pl.col("name").is_in(names))
        responses = pl.Series([row["response"] or "" for row in own])
        for pattern in chosen["pattern"].unique(maintain_order=True).head(_MOST_PHRASES):
            matches = responses.str.extract_all(pattern).list.unique(maintain_order=True)
            for row, words in zip(own, matches.list.head(_MOST_PHRASES).to_list(), strict=True):
                row.setdefault("marks", []).extend(filter(None, words))
