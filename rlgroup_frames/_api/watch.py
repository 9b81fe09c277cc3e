"""`watch`: follow growing logs, keep a store current, and alert once per incident."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from rlgroup_frames._api.audit import Audit, PathLike, audit
from rlgroup_frames._api.choosing import announce_file, choose_code, choose_settings
from rlgroup_frames._api.opening import Source
from rlgroup_frames._api.preparing import prepared
from rlgroup_frames._checks.findings import chosen, recipes
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._ingest.find import find
from rlgroup_frames._leads.verdict import judge
from rlgroup_frames._store.damage import verifying_in_turns
from rlgroup_frames._store.folder import Store, is_store
from rlgroup_frames._store.leases import Lease
from rlgroup_frames._watch.incidents import Sighting, due, sightings
from rlgroup_frames._watch.memory import Alert, Incident, Memory, Unsent, remembered
from rlgroup_frames._watch.sending import LOG, Targets
from rlgroup_frames._watch.unfinished import unfinished_steps, without_steps
from rlgroup_frames._watch.wording import tell_closing, tell_without_text
from rlgroup_frames._words import printable

# After this long without a new byte, the newest step counts as whole.
IDLE_SECONDS = 30 * 60
# The target that stands for whoever iterates over `watch`.
_CALLER = "caller"


def watch(
    source: Any,
    *,
    out: PathLike,
    every: float = 60,
    once: bool = False,
    notify: str | Iterable[str] = (),
    notify_text: bool = False,
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """Audit growing logs again and again, and yield an alert for each incident.

    An incident is a lead that is a warning or an error, with its symptoms. It alerts once, and
    again only if it gets clearly worse or returns. The store remembers that across restarts.

    Args:
        source: Files, folders, globs or URLs. They need not exist yet.
        out: The store to keep current.
        every: Seconds between two looks at the logs.
        once: Look once and stop, as for a cron job.
        notify: Apprise URLs to send the alerts to. One that fails is tried at every later look,
            at a new URL if that has taken the place of the old.
        notify_text: Leave what a lead quotes from the logs in its notification.
        **options: Those of `audit`.

    Yields:
        Dictionaries with `check`, `severity`, `run_id`, `step`, `message`, `reason` (`new`, `worse`
        or `returned`) and `also`, the other checks that the incident raised.

    Raises:
        RlgroupError: If a setting or URL is wrong. With `once`, also if the logs cannot be read.
            Otherwise that is logged as a warning, and the watch goes on.

    >>> import polars as pl, tempfile
    >>> from pathlib import Path
    >>> folder = Path(tempfile.mkdtemp())
    >>> rows = {"step": [1, 1, 2, 2], "prompt": "p", "reward": [1, 0, 1, float("nan")]}
    >>> pl.DataFrame(rows, strict=False).write_parquet(folder / "log.parquet")
    >>> look = lambda: watch(folder / "log.parquet", out=folder / "audit", once=True, report=False)
    >>> [alert["check"] for alert in look()], list(look())
    (['non-finite-reward'], [])
    """
    given = Source.of(source)
    if given.paths is None:
        raise RlgroupError("watch follows logs. Give their paths, and the store as --out.")
    if not 0 < every < 1e9:
        raise RlgroupError(f"--every must be a positive number of seconds, not {every}.")
    own = ("report", "junit", "workers", "ray", "accept_loss", "config", "unset")
    settings = {name: value for name, value in options.items() if name not in own}
    store = Store.at(out)
    store.refuse_foreign()
    config, unset = options.get("config"), options.get("unset", ())
    final, origin = choose_settings(given, config, settings, unset=unset, out=store)
    chosen(final)
    announce_file(origin)
    if code := choose_code(final, config, settings):
        options["behaviors"] = {**(options.get("behaviors") or {}), **code}
    targets = Targets([notify] if isinstance(notify, str) else list(notify), with_text=notify_text)
    return _watched(list(given.paths), store, targets, None if once else every, options)


def _watched(
    paths: list[Any], store: Store, targets: Targets, every: float | None, options: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    looked, trouble, verified = None, None, dict[str, None]()
    while True:
        result, is_idle = None, False
        try:
            files = list(find(paths))
            is_idle = time.time() - max((file.modified for file in files), default=0) > IDLE_SECONDS
            # A file that is too fresh for its times to be trusted has no stamp.
            if (files, is_idle) != looked or not all(file.stamp for file in files):
                looked = (files, is_idle)
                with verifying_in_turns(verified):
                    result, trouble = audit(paths, out=store.path, **options), None
        except RlgroupError as error:
            if every is None:
                raise
            if str(error) != trouble:
                trouble = str(error)
                LOG.warning(f"Waiting: {printable(trouble)}")
            looked = None
        if is_store(store.path):
            with remembered(store) as memory:
                if result:
                    _note_incidents(memory, result, targets, is_idle=is_idle)
                    memory.save(store)
                yield from _delivered(memory, store, targets)
        if every is None:
            return
        del result
        time.sleep(every)


def _note_incidents(memory: Memory, result: Audit, targets: Targets, *, is_idle: bool) -> None:
    catalog, checks = result._catalog, chosen(result._catalog.settings)
    unfinished = {} if is_idle else unfinished_steps(catalog)
    seen = list(sightings(catalog, checks, result._verdict, unfinished))
    incidents, alerts = due(memory.incidents, seen, is_idle=is_idle)
    if unfinished and alerts:
        # Half a step also tips findings about the steps before it, so all is checked without it.
        incidents, alerts = _due_without(catalog, unfinished, memory.incidents)
    memory.incidents = incidents
    for alert, sighting in alerts:
        summary, closing = (
            tell_without_text(sighting.lead),
            tell_closing(alert, catalog.target.path),
        )
        memory.unsent.append(Unsent(alert, summary, [_CALLER, *targets.names], closing=closing))


def _due_without(
    whole: Catalog, unfinished: dict[str, int], known: list[Incident]
) -> tuple[list[Incident], list[tuple[Alert, Sighting]]]:
    lease, checks = Lease(), chosen(whole.settings)
    manifest = without_steps(whole, unfinished)
    manifest.derived, manifest.plans = whole.derived, whole.plans
    if not any(True for log in manifest.logs for _ in log.step_counts()):
        return known, []
    catalog = Catalog(
        whole.source, Store.temporary(lease), manifest, whole.settings, whole.workers, lease
    )
    verdict = judge(prepared(catalog, recipes(checks)), checks)
    return due(known, list(sightings(catalog, checks, verdict, unfinished)), is_idle=False)


def _delivered(memory: Memory, store: Store, targets: Targets) -> Iterator[dict[str, Any]]:
    """An alert is struck off only after it has gone out, so a kill cannot lose it."""
    for unsent in list(memory.unsent):
        _readdress(unsent, targets)
        # The caller comes last, since it may never ask for more.
        for name in sorted(unsent.targets, key=lambda name: name == _CALLER):
            if name != _CALLER and not (name in targets.names and targets.send(unsent, name)):
                continue
            try:
                if name == _CALLER:
                    yield msgspec.to_builtins(unsent.alert)
            except GeneratorExit:
                _strike_off(memory, store, unsent, name)
                raise
            _strike_off(memory, store, unsent, name)


def _readdress(unsent: Unsent, targets: Targets) -> None:
    """URLs that are new take over what is owed to those that are no longer given."""
    gone = [name for name in unsent.targets if name not in (_CALLER, *targets.names)]
    new = [name for name in targets.names if name not in (*unsent.targets, *unsent.reached)]
    if gone and new:
        unsent.targets = [name for name in unsent.targets if name not in gone] + new


def _strike_off(memory: Memory, store: Store, unsent: Unsent, name: str) -> None:
    unsent.targets.remove(name)
    unsent.reached.append(name)
    memory.unsent = [other for other in memory.unsent if other.targets]
    memory.save(store)
