"""Make an opened run ready for use: the user's own behaviors, and its first tables."""

from collections.abc import Iterable

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._api.keeping import add_keys, write_values
from rlgroup_frames._api.opening import Opened
from rlgroup_frames._api.own_code import Code, run_code
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._engine.registry import RECIPES, Recipe
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._settings import FIELD, STORED_VALUES
from rlgroup_frames._tables.runs import how_many_have

UNMEASURED = "Not measured: "


def prepare_run(run: Opened, code: dict[str, Code], recipes: Iterable[Recipe]) -> Opened:
    run, recipes = _measure_behaviors(run, code), list(recipes)
    # Naming a table keeps it, so that new values or a further behavior do not make it again.
    settings = run.catalog.settings
    names = ["own_marks", "matches"] if settings.list_behaviors() else []
    names += ["rollout_keys"] if run.catalog.kept else []
    names += ["standings", "cases"] if names and RECIPES["behaviors"] in recipes else []
    prepared(run.catalog, [*recipes, *(RECIPES[name] for name in names)])
    _note_unmeasured(run, code)
    return run


def prepared(catalog: Catalog, recipes: Iterable[Recipe]) -> Catalog:
    """Make these tables in one pass, and refuse a grouping that groups nothing."""
    catalog.prepare([*recipes, RECIPES["coverage"]])
    if (rule := catalog.settings.group_by) != "auto" and not how_many_have(catalog, "group_id"):
        raise RlgroupError(
            f"No rollout has a {rule!r} to group by. --group-by takes prompt, task, position:N, "
            "cycle:N or the name of a logged field."
        )
    return catalog


def _measure_behaviors(run: Opened, code: dict[str, Code]) -> Opened:
    """The run with the values of this code, and without kept values that were unset."""
    old, settings = run.catalog, run.catalog.settings
    marks = {
        name: kept
        for name, kept in old.manifest.marks.items()
        if settings.behaviors.get(name) == STORED_VALUES and name not in code
    }
    for name, kept in marks.items():
        if settings.no_text and kept.has_quotes:
            rows = pl.read_parquet(old.kept[name].path, glob=False)
            marks[name] = write_values(
                old.target, rows, kept.reading, no_text=True, question=kept.question
            )
    for name, values in run_code(old, code):
        rows = add_keys(old, values)
        marks[name] = write_values(old.target, rows, old.reading, no_text=settings.no_text)
    if marks == old.manifest.marks:
        return run
    manifest = replace(old.manifest, marks=marks)
    catalog = Catalog(old.source, old.target, manifest, settings, old.workers, old.lease)
    catalog.reuse(old)
    return Opened(catalog, run.update)


def _note_unmeasured(run: Opened, code: dict[str, Code]) -> None:
    """Note each behavior that lacks values, and refuse a field that has none at all."""
    settings = run.catalog.settings
    notes = [note for note in run.update.notes if not note.startswith(UNMEASURED)]
    if settings.list_behaviors():
        counts = (
            run.catalog["own_marks"].group_by("name").agg(pl.col("value").null_count(), pl.len())
        )
        for name, lacking, total in (
            counts.filter(pl.col("value") > 0).sort("name").collect().rows()
        ):
            definition = settings.behaviors.get(name, "")
            if definition.startswith(FIELD) and lacking == total:
                raise RlgroupError(
                    f"No rollout has a number or a flag in the field {definition[len(FIELD) :]}, "
                    f"for the behavior {name}. Mend its name, or add --unset behaviors.{name}."
                )
            note = f"{UNMEASURED}{name}, in {lacking:,} of {total:,} rollouts."
            if definition == STORED_VALUES and name not in code:
                note += " Only its values are kept, so give it again to measure more."
            notes.append(note)
    run.update = replace(run.update, notes=notes)
