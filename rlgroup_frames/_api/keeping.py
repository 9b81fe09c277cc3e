"""Keep the values of a behavior in a store. The store never holds the code that gave them."""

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
from rlgroup_frames._store.manifest import Kept, Manifest, derived_file
from rlgroup_frames._transforms.frames import IDENTITY, finite


def keep_marks(
    run: object, name: str, marks: pl.DataFrame, *, out: str | os.PathLike[str], question: str = ""
) -> None:
    """Keep values in the store `out`, where they are the behavior `name` from then on.

        run = read(folder)
        rows = run.rollouts.head(300).select(IDENTITY).collect()
        keep_marks(run, "hedges", rows.with_columns(value=..., quote=...), out=folder)
        audit(folder, out=folder)

    `marks` has the `IDENTITY` columns as `run` gives them, `value` (a bool, a number or null), and
    perhaps `quote`. Every other rollout is not measured. Whatever had that name is replaced.

    The lock is taken here, and the store may have changed since `run` was read. A new `read` sees
    the behavior at once. `marks.parquet`, the report and the rest follow with the next audit.
    """
    opened, store = Source.of(run).run, Store.at(out)
    assert opened, "give a Run"
    if not is_store(store.path):
        raise RlgroupError(f"{out} is no store. Audit the logs with --out first.")
    rows = add_keys(opened.catalog, marks)
    with store.writing():
        manifest = store.manifest()
        manifest.settings = manifest.settings.updated({"behaviors": {name: STORED_VALUES}})
        reading, no_text = opened.catalog.reading, manifest.settings.no_text
        digest = question and xxh3_128_hexdigest(question.encode(errors="replace"))
        kept = write_values(store, rows, reading, no_text=no_text, question=digest)
        manifest.marks[name] = kept
        manifest.seals[kept.file] = store.seal(kept.file)
        manifest.results.pop("leads", None)
        store.commit(manifest)


def carry_marks(old: Catalog, new: Catalog, manifest: Manifest) -> None:
    """Keep in `manifest`, which is that of `new`, the values that only `old` has of its rollouts.

    Those are its kept values, and those of any field that is gone.
    """
    for name, definition in old.settings.behaviors.items():
        has_values = new["own_marks"].filter(name=name).select(pl.col("value").count() > 0)
        if definition.startswith(FIELD) and has_values.collect().item():
            continue
        rows = add_keys(new, old["own_marks"].filter(name=name).collect())
        question = old.manifest.marks[name].question if name in old.manifest.marks else ""
        kept = write_values(new.source, rows, new.reading, no_text=False, question=question)
        manifest.marks[name], manifest.seals[kept.file] = kept, new.source.seal(kept.file)
        manifest.settings = manifest.settings.updated({"behaviors": {name: STORED_VALUES}})


def add_keys(catalog: Catalog, marks: pl.DataFrame) -> pl.DataFrame:
    """Rows as a store keeps them, from rows with the `IDENTITY` columns."""
    value = finite(pl.col("value").cast(pl.Float64))
    quote = pl.col("quote") if "quote" in marks else pl.lit(None)
    given = marks.select(*IDENTITY, value=value, quote=quote.cast(pl.String))
    given = given.with_columns(quote=mask_texts(given["quote"]).str.head(QUOTED_CHARS))
    keys = catalog.frame("rollout_keys")
    return keys.join(given, IDENTITY, nulls_equal=True, maintain_order="left").drop(IDENTITY)


def write_values(
    store: Store, rows: pl.DataFrame, reading: str, *, no_text: bool, question: str = ""
) -> Kept:
    """`rows` are those of `add_keys`, and `reading` is their catalog's."""
    if no_text:
        rows = rows.with_columns(quote=pl.lit(None, pl.String))
    seal = store.write(file := derived_file(), rows)
    return Kept(file, seal.digest, reading, has_quotes=rows["quote"].count() > 0, question=question)
