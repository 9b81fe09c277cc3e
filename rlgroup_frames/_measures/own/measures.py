"""Turn the user's own behaviors into measures of a sample."""

from dataclasses import replace

import polars as pl

from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.base import MEASURES, Measure, list_cheap_measures
from rlgroup_frames._settings import FIELD
from rlgroup_frames._transforms.frames import IDENTITY

OWN_PREFIX = "own:"


def with_own_behaviors(rows: pl.DataFrame, t: Tables) -> pl.DataFrame:
    """Add a column for each behavior of the user's: its `value`, `quote` and `source`."""
    if not (names := t.settings.list_behaviors()):
        return rows
    ours = t["own_marks"].join(rows.lazy(), IDENTITY, "semi", nulls_equal=True).collect()
    for name in names:
        definition = t.settings.behaviors.get(name, "")
        # Use the field as the source, so that the search does not report it twice.
        is_field = definition.startswith(FIELD)
        source = definition.removeprefix(FIELD) if is_field else OWN_PREFIX + name
        mark = pl.struct("value", "quote", source=pl.lit(source)).alias(OWN_PREFIX + name)
        own = ours.filter(name=name).unique(IDENTITY).select(*IDENTITY, mark)
        rows = rows.join(own, IDENTITY, "left", nulls_equal=True, maintain_order="left")
    return rows


def list_own_measures(rows: pl.DataFrame) -> list[Measure]:
    """A behavior is a flag if its values are all 0 or 1, and otherwise a number."""
    measures = []
    for column in (name for name in rows.columns if name.startswith(OWN_PREFIX)):
        name, mark = column.removeprefix(OWN_PREFIX), pl.col(column).struct
        is_mean = not rows[column].struct["value"].is_in([0.0, 1.0]).all()
        says = f"`{name}`" if is_mean else f"the rollout shows `{name}`"
        sources = tuple(rows[column].struct["source"].head(1))
        measures.append(
            Measure(
                name,
                mark["value"],
                "behavior",
                says,
                quote=mark["quote"],
                sources=sources,
                is_mean=is_mean,
            )
        )
    return measures


def list_behavior_measures(rows: pl.DataFrame) -> list[Measure]:
    """The named behaviors and the user's own, as expressions on a `Sample`'s rows."""
    named = [replace(one, value=one.stored_value) for one in list_cheap_measures()]
    named += [one for one in MEASURES.values() if one.is_slow]
    by_name = {
        one.name: one for one in [*named, *list_own_measures(rows)] if one.kind == "behavior"
    }
    return list(by_name.values())
