"""Groups from all over a run to show as examples, and the words to mark in their text."""

from collections.abc import Mapping

import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._queries import groups
from rlgroup_frames._queries.curves import Scope
from rlgroup_frames._queries.groups import Row
from rlgroup_frames._transforms.frames import GROUP_KEY, IDENTITY, SOURCE_KEY

_MOST_SPREAD, _MOST_PHRASES = 100, 20
# Reading a step's text costs as much as the step is large, so a large log gives fewer steps.
_MOST_STEPS, _FEWEST_STEPS, _ROLLOUTS_TO_READ = 30, 6, 100_000


def spread_groups(data: Catalog, scopes: list[Scope]) -> list[Row]:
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


def add_answers(data: Catalog, loaded: list[groups.LoadedGroup]) -> None:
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


def add_phrases(data: Catalog, rows: list[Row], taught: Mapping[str, list[str]]) -> None:
    """Mark a run's suspect phrases and the user's patterns, or else the behaviors in `taught`."""
    behaviors = data.frame("behaviors").drop_nulls("pattern").sort("rank")
    for run, names in taught.items():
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
