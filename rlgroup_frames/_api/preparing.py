"""Make an opened run ready for use: measure the user's behaviors, and compute the first tables."""

from collections.abc import Iterable

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._api.keeping import add_keys, write_values
from rlgroup_frames._api.opening import Opened
from rlgroup_frames._api.own_code import Code, run_code
from rlgroup_frames._checks import CHECKS
from rlgroup_frames._checks.base import Check
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._engine.registry import RECIPES, Recipe
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._settings import FIELD, STORED_VALUES, Settings
from rlgroup_frames._tables.runs import count_with_value

_UNMEASURED = "Not measured: "


def prepare_run(run: Opened, code: dict[str, Code], recipes: Iterable[Recipe]) -> Opened:
    run, recipes = _measure_behaviors(run, code), list(recipes)
    # Tables that are requested by name get cached, so adding a behavior does not recompute them.
    settings = run.catalog.settings
    names = ["own_marks", "matches"] if settings.list_behaviors() else []
    names += ["rollout_keys"] if run.catalog.kept else []
    names += ["standings", "cases"] if names and RECIPES["behaviors"] in recipes else []
    prepare_tables(run.catalog, [*recipes, *(RECIPES[name] for name in names)])
    _note_unmeasured(run, code)
    return run


def prepare_tables(catalog: Catalog, recipes: Iterable[Recipe]) -> Catalog:
    """Compute these tables in one pass. Raises if `group_by` puts no rollout in a group."""
    catalog.prepare([*recipes, RECIPES["coverage"]])
    if (rule := catalog.settings.group_by) != "auto" and not count_with_value(catalog, "group_id"):
        raise RlgroupError(
            f"No rollout has a {rule!r} to group by. --group-by takes prompt, task, position:N, "
            "cycle:N or the name of a logged field."
        )
    return catalog


def list_builtin_checks(settings: Settings) -> list[Check]:
    """The selected checks, without the user's SQL checks, which only `audit` may run."""
    names = dict.fromkeys(settings.select or CHECKS)
    return [CHECKS[name] for name in names if name in CHECKS and name not in settings.ignore]


def _measure_behaviors(run: Opened, code: dict[str, Code]) -> Opened:
    """Run the behaviors that are code, and drop the saved values of those that were unset."""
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
    """Add a note for each behavior with missing values. A field with no values is an error."""
    settings = run.catalog.settings
    notes = [note for note in run.update.notes if not note.startswith(_UNMEASURED)]
    if settings.list_behaviors():
        counts = (
            run.catalog["own_marks"].group_by("name").agg(pl.col("value").null_count(), pl.len())
        )
        for name, missing, total in (
            counts.filter(pl.col("value") > 0).sort("name").collect().rows()
        ):
            definition = settings.behaviors.get(name, "")
            if definition.startswith(FIELD) and missing == total:
                raise RlgroupError(
                    f"No rollout has a number or boolean in the field {definition[len(FIELD) :]}, "
                    f"for the behavior {name}. Fix the field's name, or add "
                    f"--unset behaviors.{name}."
                )
            note = f"{_UNMEASURED}{name}, in {missing:,} of {total:,} rollouts."
            if definition == STORED_VALUES and name not in code:
                note += " The store keeps only its values. Give it again to measure the rest."
            notes.append(note)
    run.update = replace(run.update, notes=notes)
