"""Reward components: their values and their weighted sum."""

from collections.abc import Sequence

import polars as pl

# Each component takes a pass over the rollouts, and a log may use new names for every task.
MOST_COMPONENTS = 256


def decode_components(rows: pl.DataFrame, names: Sequence[str]) -> dict[str, pl.Series]:
    """Each named component's value per rollout. NaN and infinite values are kept."""
    if not names:
        return {}
    # Most runs have few distinct values, and decoding is slow.
    distinct = rows["components"].drop_nulls().unique()
    fields = distinct.str.json_decode(pl.Struct(dict.fromkeys(names, pl.String)))
    # By position, since Polars takes a name such as `*` for a pattern.
    fields = fields.struct.rename_fields([str(n) for n in range(len(names))])
    places = rows["components"].replace_strict(distinct, range(len(distinct)), default=None)
    places = places.cast(pl.UInt32)
    return {name: fields.struct[n].cast(pl.Float64).gather(places) for n, name in enumerate(names)}


def apply_weights(
    rows: pl.DataFrame, weights: dict[str, float], *, skip_missing: bool
) -> pl.DataFrame:
    """Set `reward` to the weighted sum. A missing component makes it null, unless skipped."""
    if not weights:
        return rows
    values = decode_components(rows, list(weights))
    terms = [pl.lit(values[name]).alias(str(n)) * weights[name] for n, name in enumerate(weights)]
    if skip_missing:
        terms = [term.fill_nan(None) for term in terms]
    known = [term.is_not_null() for term in terms]
    scored = pl.any_horizontal(known) if skip_missing else pl.all_horizontal(known)
    return rows.with_columns(reward=pl.when(scored).then(pl.sum_horizontal(terms)), as_stored=False)
