"""The values of the user's own behaviors, and the `marks` table.

They are not part of `readings`, so that table stays cached when a behavior is added.
"""

import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, empty, partition_table
from rlgroup_frames._measures.base import list_cheap_measures
from rlgroup_frames._secrets import mask_texts
from rlgroup_frames._settings import FIELD
from rlgroup_frames._tables.rollout_keys import look_up
from rlgroup_frames._tables.texts import SAID, add_own_words
from rlgroup_frames._transforms.frames import GROUP_KEY, IDENTITY, PLACE, finite
from rlgroup_frames._transforms.values import json_member
from rlgroup_frames.schema import TABLES

QUOTED_CHARS = 200
_ROLLOUT = [*GROUP_KEY, "rollout_id", "data_source", *PLACE]
_NO_QUOTE = pl.lit(None, pl.String)
_FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


@partition_table(["rollouts", "rollout_keys", "matches"], uses=["behaviors"])
def own_marks(t: PartitionTables) -> pl.DataFrame:
    """Each behavior has a row for every rollout, in the order of `readings`."""
    frames, settings = [empty("own_marks")], t.settings
    if not settings.list_behaviors() or not (files := t.each("rollouts")):
        return frames[0]
    rows = pl.concat(file.select(_ROLLOUT) for file in files).collect()
    found = {name: t.frame("matches").filter(name=name) for name in settings.patterns}
    for name, definition in settings.behaviors.items():
        if definition.startswith(FIELD):
            value = _read_field(definition.removeprefix(FIELD))
            values = (file.select(value=value, quote=_NO_QUOTE).collect() for file in files)
            found[name] = pl.concat(values)
        elif kept := t.kept.get(name):
            known = t.frame("rollout_keys").unique(IDENTITY, keep="first")
            keys = rows.join(known, IDENTITY, "left", nulls_equal=True, maintain_order="left")
            found[name] = look_up(keys, pl.scan_parquet(kept.path, glob=False), kept.key)
    for name in settings.list_behaviors():
        values_of = rows.hstack(found[name]) if name in found else rows
        frames.append(values_of.with_columns(name=pl.lit(name)))
    return pl.concat(frames, how="diagonal")


@partition_table(["rollouts"], uses=["patterns"])
def matches(t: PartitionTables) -> pl.DataFrame:
    frames = [empty("matches")]
    for file in t.each("rollouts") if t.settings.patterns else ():
        words = add_own_words(file.select(SAID).collect())["words"]
        for name, pattern in t.settings.patterns.items():
            has = words.str.contains(pattern)
            # Mask first: a match may hold only part of a secret, which would not be recognized.
            shown = mask_texts(words.set(~has.fill_null(False), None))
            quote = shown.str.extract(pattern, 0).str.head(QUOTED_CHARS) + ""
            frames.append(pl.select(name=pl.lit(name), value=has.cast(pl.Float64), quote=quote))
    return pl.concat(frames)


def _read_field(name: str) -> pl.Expr:
    """A reward component, another logged field, or a column of `rollouts`. "a.b" is b in a."""
    texts = []
    for column in ("components", "extra"):
        texts.append(json_member(pl.col(column), name))
        if "." in name:
            nested = pl.col(column)
            for part in name.split("."):
                nested = json_member(nested, part)
            texts.append(nested)
    if name in TABLES["rollouts"].columns:
        texts.append(pl.col(name).cast(pl.String))
    return read_flag_or_number(pl.coalesce(texts).str.strip_chars(' "'))


def read_flag_or_number(text: pl.Expr) -> pl.Expr:
    """Parse true, false, yes, no or a number. Any other text gives null."""
    return finite(text.str.to_lowercase().replace(_FLAGS).cast(pl.Float64, strict=False))


@partition_table(["cases", "own_marks"], uses=["patterns", "behaviors"])
def marks(t: PartitionTables) -> pl.DataFrame:
    """A user's behavior replaces a named behavior of the same name."""
    named = {one.name for one in list_cheap_measures() if one.kind == "behavior"}
    shown = t.frame("cases").filter(pl.col("name").is_in(named - {*t.settings.list_behaviors()}))
    own = t.frame("own_marks")
    rows = pl.concat([shown.with_columns(value=1.0).select(own.columns), own])
    return rows.sort("run_id", "step", "split", *PLACE, "name", maintain_order=True)
