"""Save a behavior's values in a store. The code that computed them is never stored."""

import os

import polars as pl
from xxhash import xxh3_128_hexdigest

from rlgroup_frames._api.opening import Source
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._measures.own.marks import QUOTED_CHARS
from rlgroup_frames._secrets import mask_texts
from rlgroup_frames._settings import FIELD, STORED_VALUES
from rlgroup_frames._store.folder import Store, is_store
from rlgroup_frames._store.manifest import Kept, Manifest, name_derived_file
from rlgroup_frames._transforms.frames import IDENTITY, finite


def keep_marks(
    run: object, name: str, marks: pl.DataFrame, *, out: str | os.PathLike[str], question: str = ""
) -> None:
    """Save values in the store `out`, as the behavior `name`. This replaces any of that name.

    `marks` has the `IDENTITY` columns of `run`, a `value` (bool, number or null) and optionally a
    `quote`. Rollouts that it lacks count as not measured.

    This takes the store's lock, so the store may have changed since `run` was read. A new `read`
    sees the behavior at once. `marks.parquet` and the report are updated by the next audit.
    """
    opened, store = Source.of(run).run, Store.at(out)
    assert opened, "give a Run"
    if not is_store(store.path):
        raise RlgroupError(f"{out} is not a store. Audit the logs with --out first.")
    rows = add_keys(opened.catalog, marks)
    with store.writing():
        manifest = store.manifest()
        manifest.settings = manifest.settings.override({"behaviors": {name: STORED_VALUES}})
        reading, no_text = opened.catalog.reading, manifest.settings.no_text
        digest = question and xxh3_128_hexdigest(question.encode(errors="replace"))
        kept = write_values(store, rows, reading, no_text=no_text, question=digest)
        manifest.marks[name] = kept
        manifest.seals[kept.file] = store.seal(kept.file)
        manifest.results.pop("leads", None)
        store.commit(manifest)


def carry_marks(old: Catalog, new: Catalog, manifest: Manifest) -> None:
    """Copy behaviors that cannot be measured again from `old` to its rescored copy, `new`.

    These are the saved values, and the fields that rescoring removed. `manifest` is that of `new`,
    and is changed in place.
    """
    for name, definition in old.settings.behaviors.items():
        has_values = new["own_marks"].filter(name=name).select(pl.col("value").count() > 0)
        if definition.startswith(FIELD) and has_values.collect().item():
            continue
        rows = add_keys(new, old["own_marks"].filter(name=name).collect())
        question = old.manifest.marks[name].question if name in old.manifest.marks else ""
        kept = write_values(new.source, rows, new.reading, no_text=False, question=question)
        manifest.marks[name], manifest.seals[kept.file] = kept, new.source.seal(kept.file)
        manifest.settings = manifest.settings.override({"behaviors": {name: STORED_VALUES}})


def add_keys(catalog: Catalog, marks: pl.DataFrame) -> pl.DataFrame:
    """Convert marks to their stored form: `rollout_keys` replace the `IDENTITY` columns."""
    value = finite(pl.col("value").cast(pl.Float64))
    quote = pl.col("quote") if "quote" in marks else pl.lit(None)
    given = marks.select(*IDENTITY, value=value, quote=quote.cast(pl.String))
    given = given.with_columns(quote=mask_texts(given["quote"]).str.head(QUOTED_CHARS))
    keys = catalog.frame("rollout_keys")
    return keys.join(given, IDENTITY, nulls_equal=True, maintain_order="left").drop(IDENTITY)


def write_values(
    store: Store, rows: pl.DataFrame, reading: str, *, no_text: bool, question: str = ""
) -> Kept:
    """Write the rows from `add_keys`. `reading` is `Catalog.reading` of the same catalog."""
    if no_text:
        rows = rows.with_columns(quote=pl.lit(None, pl.String))
    seal = store.write(file := name_derived_file(), rows)
    return Kept(file, seal.digest, reading, has_quotes=rows["quote"].count() > 0, question=question)
