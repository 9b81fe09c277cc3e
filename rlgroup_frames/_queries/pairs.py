"""A pair of siblings, one with a behavior and one without."""

import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._queries import groups
from rlgroup_frames._queries.groups import LoadedGroup, Row
from rlgroup_frames._words import list_some, shorten


def find_behavior(data: Catalog, wanted: str, run_id: str | None) -> Row:
    """A behavior by its name, its rank, or some words of its name."""
    rows, name = data.frame("behaviors"), pl.col("name")
    if run_id is not None:
        rows = rows.filter(run_id=run_id)
    rows = rows.sort(pl.col("data_source").is_not_null(), "rank", "run_id")
    by_rank = (pl.col("rank").cast(pl.String) == wanted) & pl.col("data_source").is_null()
    by_words = name.str.to_lowercase().str.contains(wanted.lower(), literal=True)
    for condition in (name == wanted, by_rank, by_words):
        if len(found := rows.filter(condition)):
            return found.row(0, named=True)
    known = list_some(f'"{shorten(name, 40)}"' for name in rows["name"].unique(maintain_order=True))
    raise RlgroupError(f"No behavior is named {wanted!r}. There are: {known or 'none'}.")


def load_pairs(data: Catalog, behaviors: list[Row]) -> list[LoadedGroup | None]:
    """For each row of `behaviors`, its example rollout and a sibling to compare it with."""
    wanted = {
        number: facts
        for number, row in enumerate(behaviors)
        if row["example_rollout"] and (facts := groups.find_containing(data, _locate_example(row)))
    }
    loaded = dict(zip(wanted, groups.load(data, list(wanted.values())), strict=True))
    return [
        _select_pair(loaded[n], row) if n in loaded else None for n, row in enumerate(behaviors)
    ]


def _locate_example(behavior: Row) -> Row:
    return {
        "run_id": behavior["run_id"],
        "split": behavior["example_split"],
        "step": behavior["example_step"],
        "group_id": behavior["example_group"],
        "rollout_id": behavior["example_rollout"],
    }


def _select_pair(group: LoadedGroup, behavior: Row) -> LoadedGroup:
    by_id = {row["rollout_id"]: row for row in group.rollouts}
    sides = {"With": behavior["example_rollout"], "Without": behavior["example_sibling"]}
    if behavior["is_mean"]:
        sides = dict(zip(("More", "Less"), sides.values(), strict=True))
    pair = [by_id[own] | {"side": side} for side, own in sides.items() if own in by_id]
    for row in pair if behavior["pattern"] else ():
        matches = pl.Series([row["response"] or ""]).str.extract_all(behavior["pattern"])[0]
        row["marks"] = [words for words in matches.unique(maintain_order=True).head(20) if words]
    return LoadedGroup(group.facts, pair)
