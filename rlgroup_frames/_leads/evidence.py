"""Finds the rollouts behind a general lead: in the sample, or for a warning in the whole run."""

from functools import partial

import numpy as np
import polars as pl

from rlgroup_frames._checks.base import Evidence
from rlgroup_frames._checks.findings import select_example_columns
from rlgroup_frames._checks.queries import ROLLOUT_KEY
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._engine.registry import PartitionTables, Recipe
from rlgroup_frames._formats.values import hash_text
from rlgroup_frames._measures.own.measures import OWN_PREFIX
from rlgroup_frames._measures.search.examined import NEEDS, read_conversations
from rlgroup_frames._measures.search.fields import PREFIX, with_fields
from rlgroup_frames._measures.search.questions import IN_SLICE, Answers
from rlgroup_frames._transforms.frames import IDENTITY, PLACE
from rlgroup_frames._words import shorten
from rlgroup_frames.schema import DECLARED

COLUMNS = [*ROLLOUT_KEY, *PLACE, "data_source", "reward"]
_MOST_EXTREMES = 20


def pick_rollouts(found: Answers) -> pl.DataFrame:
    """The sampled rollouts that show a measure, with the clearest examples first."""
    sample, values, change = found.inquiry.sample, found.values, found.change
    score = np.zeros(sample.n)
    if change:
        score += 4 * np.isin(sample.step, change.steps)
    if found.place:
        score += 2 * found.place.where.rows
    if found.split_gap:
        score += 2 * sample.in_validation
    if found.effect and found.effect.gain > 0:
        score += sample.center(sample.reward) > 0
        score += 0 if sample.right is None else sample.right == 0
    if found.is_flag:
        places = np.flatnonzero(values == 1)
    else:
        ranks = found.inquiry.matrix.values[:, found.column]
        score += -ranks if change and not change.is_rise else ranks
        places = np.flatnonzero(np.isfinite(values))
    places = places[np.argsort(-score[places], kind="stable")]
    quote = found.measure.quote
    rows = sample.rows.with_columns(quote=pl.lit(None, pl.String) if quote is None else quote)
    picked: pl.DataFrame = rows[places if found.is_flag else places[:_MOST_EXTREMES]]
    return picked


def choose_quote(found: Answers, rows: pl.DataFrame) -> str:
    """Choose log text as an example: the measure's quote, its companion's, or a response's end."""
    if rows.is_empty():
        return ""
    mates = found.companion.measures if found.companion else []
    quotes = [pl.col("quote"), *(mate.quote for mate in mates if mate.quote is not None)]
    if found.is_flag and found.measure.kind != "field":
        quotes.append(pl.col("words").str.tail(140))
    texts = rows.head(20).select(pl.coalesce(quotes)).to_series().drop_nulls()
    text = " ".join(texts[0].split()) if len(texts) else ""
    return f'"{shorten(text, 200)}"' if text else ""


def count_concerned(found: Answers) -> int:
    """Count the sampled rollouts with a flag. For a number, count those in the changed steps."""
    if found.is_flag or not found.change:
        return found.hits if found.is_flag else found.cases
    is_changed = np.isin(found.inquiry.sample.step, found.change.steps)
    return int((is_changed & np.isfinite(found.values)).sum())


def count_affected(catalog: Catalog, run_id: str | None, evidence: pl.DataFrame) -> int:
    """Count the rollouts in the groups, steps or data sources that the evidence names."""
    places = select_example_columns(evidence)
    names = ("split", "step", "group_id", "data_source")
    key = [name for name in names if not places[name].null_count()]
    if not key:
        return 0
    groups = catalog["group_facts"].filter(pl.col("run_id").eq_missing(run_id))
    named = groups.join(places.lazy(), key, "semi")
    return int(named.select(pl.col("n_rollouts").sum()).collect().item())


def count_everywhere(catalog: Catalog, found: Answers) -> Evidence | None:
    """Find all rollouts of the store that have a flag. None if it is defined only on the sample."""
    value, rows = found.measure.value, found.inquiry.sample.rows
    columns = set(value.meta.root_names())
    if found.is_flag and columns == {OWN_PREFIX + found.measure.name}:
        shown = catalog["own_marks"].filter(pl.col("value") > 0, name=found.measure.name)
        return Evidence(None, catalog["grouped"].join(shown, IDENTITY, "semi").select(COLUMNS))
    fields = {name: rows.schema[name] for name in columns if name.startswith(PREFIX)}
    known = {*DECLARED["examined"].columns, *fields, "group"}
    if not found.is_flag or not columns or not columns <= known:
        return None
    if IN_SLICE in found.measure.sources:
        return None  # a slice is a list of the sample's rows
    types = sorted((name, str(dtype)) for name, dtype in fields.items())
    name = f"rollouts_with_{hash_text(value.meta.serialize(format='json') + str(types))}"
    recipe = Recipe(name, partial(_find_in_partition, value, fields), tuple(NEEDS), True)
    catalog.prepare([recipe])
    files = catalog.files(name)
    return Evidence(catalog.examined(name), catalog.lease.scan(files)) if files else None


def _find_in_partition(
    value: pl.Expr, fields: dict[str, pl.DataType], t: PartitionTables
) -> Evidence:
    rows = t.frame("readings").with_columns(group="group_number")
    wanted = {*value.meta.root_names(), *(["extra"] if fields else [])}
    found = [rows.clear().select(COLUMNS)]
    for part in read_conversations(t, rows, pl.repeat(True, pl.len()), wanted - set(rows.columns)):
        part = with_fields(part, fields) if fields else part
        found.append(part.filter(value.cast(pl.Float64) == 1).select(COLUMNS))
    return Evidence(len(rows), pl.concat(found))
