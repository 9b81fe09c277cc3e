"""Write an audit into its store."""

from pathlib import Path

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._checks import CHECKS
from rlgroup_frames._checks.findings import name_evidence_view
from rlgroup_frames._checks.novelty import SEEN_SCHEMA
from rlgroup_frames._checks.results import Checked
from rlgroup_frames._duckdb import VIEWS, build_init_sql
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._engine.registry import RECIPES, empty
from rlgroup_frames._ingest import Update
from rlgroup_frames._leads.verdict import tabulate_leads
from rlgroup_frames._report import page
from rlgroup_frames._report.result import Result, render_json
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import Manifest, name_derived_file
from rlgroup_frames._store.staging import REPORT, RESULT, SEEN, Staging
from rlgroup_frames.schema import TABLES

PUBLISHED = [RECIPES[name] for name in TABLES if name in RECIPES]


def read_seen(store: Store, update: Update) -> pl.DataFrame:
    """Read the record of what earlier audits found, which `--only-new` compares with."""
    try:
        return pl.read_parquet((store.path / SEEN).read_bytes())
    except (FileNotFoundError, pl.exceptions.PolarsError):
        if store.manifest().logs:
            update.notes.append("The record of earlier findings was lost, so all count as new.")
        return pl.DataFrame(schema=SEEN_SCHEMA)


def stage_results(
    catalog: Catalog, checked: Checked, result: Result, seen: pl.DataFrame, *, report: bool
) -> tuple[Staging, Manifest]:
    """Write the store's visible files under temporary names, and build their manifest."""
    store, staging, views = catalog.target, Staging(catalog.target), {}
    for recipe in PUBLISHED:
        name = f"{recipe.name}.parquet"
        if recipe.per_partition:
            files = catalog.files(recipe.name) or [_write_derived(catalog, empty(recipe.name))]
            staging.add_folder(name, [(f"{n:06}.parquet", file) for n, file in enumerate(files)])
            views[recipe.name] = [f"{name}/{n:06}.parquet" for n in range(len(files))]
        elif recipe.name in VIEWS:
            staging.add(name, catalog[recipe.name].drop("text"))
        else:
            staging.add(name, catalog[recipe.name])
            views[recipe.name] = [name]
    results = {}
    for name, rows in {
        "findings": result.findings(),
        "leads": tabulate_leads(result.leads),
    }.items():
        results[name], views[name] = _write_derived(catalog, rows), [f"{name}.parquet"]
        staging.add(f"{name}.parquet", rows)
    evidence = {check: _write_derived(catalog, rows) for check, rows in checked.evidence.items()}
    named = [(f"{check}.parquet", file) for check, file in evidence.items()]
    staging.add_folder("evidence", named, _list_evidence_files(store).__contains__)
    results |= {name_evidence_view(check): file for check, file in evidence.items()}
    views |= {name_evidence_view(check): [f"evidence/{check}.parquet"] for check in evidence}
    staging.add("init.sql", build_init_sql(store.path, views).encode())
    if report:
        staging.add(REPORT, page.render_report(catalog, result).encode())
    staging.add(RESULT, render_json(result).encode())
    staging.add(SEEN, seen)
    manifest = replace(
        catalog.manifest,
        settings=catalog.settings.without_code(),
        plans=catalog.plans,
        derived=catalog.derived,
        results={view: f"derived/{file.name}" for view, file in results.items()},
    )
    seals = catalog.manifest.seals | catalog.seals
    manifest.seals = {
        name: seals.get(name) or store.seal(name) for name in sorted(manifest.files())
    }
    return staging, manifest


def _list_evidence_files(store: Store) -> set[str]:
    """The names of the evidence files that earlier audits may have written."""
    views = (view for view in store.manifest().results if view.startswith("evidence_"))
    checks = [*CHECKS, *(view.removeprefix("evidence_").replace("_", "-") for view in views)]
    return {f"{check}.parquet" for check in checks}


def _write_derived(catalog: Catalog, frame: pl.DataFrame) -> Path:
    """Write a frame as an internal file of the store, which is kept while a reader needs it."""
    name = name_derived_file()
    catalog.seals[name] = catalog.target.write(name, frame)
    return catalog.target.inner / name
