"""The catalog, which gives any declared table of a store by name, and computes it if needed."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import polars as pl
from xxhash import xxh3_128_hexdigest

from rlgroup_frames._engine.deriving import Deriving, derive_all, list_paths
from rlgroup_frames._engine.partitions import Partition, StoredRun, list_reject_ranges
from rlgroup_frames._engine.parts import read_rejects
from rlgroup_frames._engine.registry import (
    RECIPES,
    KeptValues,
    Needed,
    Recipe,
    empty,
    find_runs,
    select_declared,
)
from rlgroup_frames._engine.small_runs import LEAST_RUNS, may_share, pool_partitions
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._settings import INTERPRETING, PARSING, Settings
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.leases import Lease
from rlgroup_frames._store.manifest import Derived, Manifest, Seal, name_derived_file
from rlgroup_frames._version import __version__
from rlgroup_frames._workers import Workers
from rlgroup_frames.schema import DECLARED, STORED
from rlgroup_frames.schema._plan import Decisions, Plan

# A table depends on these settings only if it, or a table that it needs, lists them in `uses`.
_USER_BEHAVIORS = ("patterns", "behaviors")
# A run's plan does not depend on these.
_AFTER_THE_PLAN = (*_USER_BEHAVIORS, "tool_error")
# A table without text stays in memory once it has been read, up to this many values. A larger one
# is scanned for just the columns that each query needs.
_MOST_VALUES_IN_MEMORY = 7_000_000


@dataclass
class _Slot:
    """A partition, and those of its tables that are ready."""

    partition: Partition
    plan: Plan
    key: str
    tables: dict[str, Derived] = field(default_factory=dict)
    files: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class Catalog:
    """Reads parts and cached tables from `source`, and writes the tables it lacks to `target`."""

    source: Store
    target: Store
    manifest: Manifest
    settings: Settings
    workers: Workers
    lease: Lease
    # The cached plans and tables that were used, for the next manifest.
    plans: dict[str, Decisions] = field(default_factory=dict)
    derived: dict[str, Derived] = field(default_factory=dict)
    seals: dict[str, Seal] = field(default_factory=dict)
    _signatures: dict[str, str] = field(default_factory=dict)
    _loaded: dict[str, pl.LazyFrame] = field(default_factory=dict)

    def __getitem__(self, name: str) -> pl.LazyFrame:
        if name not in self._loaded:
            recipe = RECIPES[name]
            self.prepare([recipe])
            table = self.scan(name) if recipe.per_partition else self._load_run_table(recipe)
            values = self._estimate_rows(recipe) * len(DECLARED[name].columns)
            is_small = not recipe.large and values <= _MOST_VALUES_IN_MEMORY
            self._loaded[name] = table.collect().lazy() if is_small else table
        return self._loaded[name]

    def _estimate_rows(self, recipe: Recipe) -> int:
        """A table's row count. For an uncached run table, that of its largest input."""
        if recipe.per_partition:
            return sum(slot.tables[recipe.name].rows for slot in self._slots)
        key = self._make_run_key(recipe)
        if kept := self.derived.get(key) or self.manifest.derived.get(key):
            return kept.rows
        return max((self._estimate_rows(RECIPES[need]) for need in recipe.needs), default=0)

    def frame(self, name: str) -> pl.DataFrame:
        return self[name].collect()

    def scan(self, name: str, steps: Iterable[int | None] | None = None) -> pl.LazyFrame:
        """Scan a partition table. With `steps`, skip the partitions that hold none of them."""
        files = self.files(name, steps)
        return self.lease.scan(files) if files else empty(name).lazy()

    def files(self, name: str, steps: Iterable[int | None] | None = None) -> list[Path]:
        if name in RECIPES:
            self.prepare([RECIPES[name]])
        slots = self._slots
        if steps is not None:
            # Events name no step, so their partitions may hold any.
            wanted = {*steps, None}
            slots = [
                slot
                for slot in slots
                # An update may move a rollout to any step.
                if slot.partition.updates or any(step in wanted for _, step in slot.partition.steps)
            ]
        return [Path(file) for slot in slots for file in slot.files[name]]

    def files_by_partition(self, name: str) -> list[list[Path]]:
        self.prepare([RECIPES[name]])
        return [list(map(Path, slot.files[name])) for slot in self._slots]

    def interprets_like(self, settings: Settings) -> bool:
        return all(getattr(settings, n) == getattr(self.settings, n) for n in INTERPRETING)

    def reuse(self, other: "Catalog") -> None:
        """Take over the work of another catalog of the same stores."""
        self.plans, self.derived = dict(other.plans), dict(other.derived)

    @cached_property
    def reading(self) -> str:
        """A digest of how the logs were parsed."""
        versions = sorted({log.parsed_with for log in self.manifest.logs})
        parsing = [getattr(self.settings, name) for name in PARSING]
        return xxh3_128_hexdigest(msgspec.json.encode([versions, parsing], order="sorted"))

    @cached_property
    def kept(self) -> dict[str, KeptValues]:
        """Each user behavior's stored values. Those computed just now are in `target`."""
        found = {}
        for name, kept in self.manifest.marks.items():
            store = self.target if (self.target.inner / kept.file).exists() else self.source
            key = "key" if kept.reading == self.reading else "bare_key"
            found[name] = KeptValues(str(store.inner / kept.file), key)
        return found

    def examined(self, name: str) -> int:
        return sum(slot.tables[name].examined for slot in self._slots)

    def prepare(self, recipes: Iterable[Recipe]) -> None:
        """Compute the missing partition tables that these recipes need, in one pass."""
        wanted = list(
            {r.name: r for recipe in recipes for r in self._list_partition_inputs(recipe)}.values()
        )
        work = []
        for number, slot in enumerate(self._slots):
            missing = [recipe for recipe in wanted if not self._load_if_cached(slot, recipe)]
            if missing:
                for need in {need for recipe in missing for need in recipe.needs}:
                    self._load_if_cached(slot, RECIPES[need])
                stores, files = (self.source, self.target), dict(slot.files)
                deriving = Deriving(
                    *stores, slot.partition, slot.plan, self.settings, missing, files, self.kept
                )
                work.append((number, deriving))
        recipe_of = RECIPES | {recipe.name: recipe for recipe in wanted}
        for number, made, seals in derive_all(work, self.workers):
            self.seals |= seals
            for name, derived in made.items():
                self._keep(self._slots[number], recipe_of[name], derived, self.target)

    @cached_property
    def stored_runs(self) -> list[tuple[StoredRun, Decisions]]:
        runs = find_runs(self.source, self.manifest, self.settings)
        if not runs:
            first = self.stored_rejects().select("source_file", "source_line", "reason").rows()[:1]
            cause = "{}, line {}: {}".format(*first[0]) if first else "the logs hold no rows"
            raise RlgroupError(f"No rollout could be read. {cause}.")
        return [(run, self._get_or_decide_plan(run, decide)) for run, decide in runs]

    def stored_rejects(self) -> pl.DataFrame:
        """Every unreadable line, and every damaged file, which is listed as its line 1."""
        ranges = [rows for log in self.manifest.counted() for rows in list_reject_ranges(log)]
        passed_over = self.manifest.passed_over.items()
        whole = [(path, 1, why.reason, None, False) for path, why in passed_over if why.damaged]
        files = pl.DataFrame(whole, STORED["rejects"].schema, orient="row")
        return pl.concat([read_rejects(self.source, ranges), files])

    def stored_part(self, file: str) -> pl.DataFrame:
        return pl.read_parquet(self.source.inner / file, glob=False)

    @cached_property
    def _slots(self) -> list[_Slot]:
        own: list[tuple[Partition, Plan]] = []
        shared = defaultdict[str, list[tuple[Partition, Plan]]](list)
        for run, decisions in self.stored_runs:
            for partition in run.partitions():
                is_small = partition.rows == run.rows.total() and may_share(partition)
                kind = _digest(partition.quirks, decisions.plan) if is_small else ""
                shared[kind].append((partition, decisions.plan))
        for kind, alike in shared.items():
            if kind and len(alike) > 1 and len(self.stored_runs) >= LEAST_RUNS:
                own += [(pool, alike[0][1]) for pool in pool_partitions([p for p, _ in alike])]
            else:
                own += alike
        own.sort(key=lambda slot: slot[0].run)
        return [_Slot(rows, plan, _digest(_describe_rows(rows), plan)) for rows, plan in own]

    def _get_or_decide_plan(self, run: StoredRun, decide: Callable[[], Decisions]) -> Decisions:
        settings = [
            getattr(self.settings, name) for name in INTERPRETING if name not in _AFTER_THE_PLAN
        ]
        rows = _describe_rows(run.select(run.steps()))
        name = _digest(rows, run.summary, run.has_few_tokens(), settings)
        if name in self.manifest.plans:
            self.plans[name] = msgspec.convert(self.manifest.plans[name], Decisions)
        elif name not in self.plans:
            self.plans[name] = decide()
        return self.plans[name]

    def _load_if_cached(self, slot: _Slot, recipe: Recipe) -> bool:
        """Whether a slot has this table, after looking for it in the cache."""
        if recipe.name not in slot.tables:
            name = self._make_key(slot, recipe)
            if name in self.manifest.derived:
                self._keep(slot, recipe, self.manifest.derived[name], self.source)
            elif name in self.derived:
                self._keep(slot, recipe, self.derived[name], self.target)
        return recipe.name in slot.tables

    def _keep(self, slot: _Slot, recipe: Recipe, derived: Derived, store: Store) -> None:
        slot.tables[recipe.name] = derived
        if recipe.cached(slot.plan) if callable(recipe.cached) else recipe.cached:
            self.derived[self._make_key(slot, recipe)] = derived
        slot.files[recipe.name] = list_paths(derived, self.source, store)

    def _make_key(self, slot: _Slot, recipe: Recipe) -> str:
        return _digest(slot.key, self._make_signature(recipe))

    def _make_signature(self, recipe: Recipe) -> str:
        """A digest of all that a table depends on, besides its partition's rows and plan."""
        if recipe.name not in self._signatures:
            needs = [self._make_signature(RECIPES[need]) for need in recipe.needs]
            settings = [repr(getattr(self.settings, name)) for name in recipe.uses]
            if "behaviors" in recipe.uses:
                marks = self.manifest.marks
                settings += [repr([n, marks[n].digest, self.kept[n].key]) for n in sorted(marks)]
            columns = list(DECLARED[recipe.name].columns) if recipe.name in DECLARED else []
            self._signatures[recipe.name] = _digest(
                recipe.name, recipe.version, columns, settings, needs
            )
        return self._signatures[recipe.name]

    def _load_run_table(self, recipe: Recipe) -> pl.LazyFrame:
        name = self._make_run_key(recipe)
        if name in self.manifest.derived:
            self._keep_with_inputs(recipe)
            return self.lease.scan([self.source.inner / self.derived[name].files[0]])
        if name in self.derived:
            return self.lease.scan([self.target.inner / self.derived[name].files[0]])
        table: pl.LazyFrame = recipe.function(Needed(self, recipe.name, recipe.needs)).lazy()
        table = table.select(*DECLARED[recipe.name].columns)
        if recipe.cached:
            frame, file = select_declared(table.collect(), recipe.name), name_derived_file()
            self.seals[file] = self.target.write(file, frame)
            self.derived[name] = Derived([file], len(frame))
            is_small = len(frame) * frame.width <= _MOST_VALUES_IN_MEMORY
            table = frame.lazy() if is_small else self.lease.scan([self.target.inner / file])
        return table

    def _keep_with_inputs(self, recipe: Recipe) -> None:
        """Keep a cached table and its cached inputs, which the next audit needs for new steps."""
        if recipe.per_partition:
            for slot in self._slots:
                self._load_if_cached(slot, recipe)
            return
        if (name := self._make_run_key(recipe)) in self.manifest.derived:
            self.derived[name] = self.manifest.derived[name]
        for need in recipe.needs:
            self._keep_with_inputs(RECIPES[need])

    def _make_run_key(self, recipe: Recipe) -> str:
        settings = [
            getattr(self.settings, name) for name in INTERPRETING if name not in _USER_BEHAVIORS
        ]
        return (
            _digest(self._all_keys, self._make_signature(recipe), settings) if recipe.cached else ""
        )

    @cached_property
    def _all_keys(self) -> str:
        curves = {path: (c.digest, c.named) for path, c in self.manifest.curves.items() if c.file}
        return _digest([slot.key for slot in self._slots], self.manifest.summaries, curves)

    def _list_partition_inputs(self, recipe: Recipe) -> list[Recipe]:
        """The partition tables that must be saved for a table to be read."""
        if recipe.per_partition:
            return [recipe]
        if self._make_run_key(recipe) in self.manifest.derived:
            return []
        return [
            inner for need in recipe.needs for inner in self._list_partition_inputs(RECIPES[need])
        ]


def _describe_rows(partition: Partition) -> list[Any]:
    steps = [(step, [rows[1:] for rows in ranges]) for step, ranges in partition.steps.items()]
    return [partition.run, steps, partition.rejects, [rows[1:] for rows in partition.updates]]


def _digest(*inputs: Any) -> str:
    encoded = msgspec.json.encode([__version__, *inputs], order="deterministic", enc_hook=str)
    return xxh3_128_hexdigest(encoded)
