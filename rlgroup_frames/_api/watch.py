"""`watch`: audit growing logs repeatedly, and send one alert for each problem."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from rlgroup_frames._api.audit import Audit, PathLike, audit
from rlgroup_frames._api.choosing import announce_file, choose_code, choose_settings
from rlgroup_frames._api.opening import Source
from rlgroup_frames._api.preparing import prepare_tables
from rlgroup_frames._checks.findings import choose_checks, list_recipes
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._ingest.find import find
from rlgroup_frames._leads.verdict import judge
from rlgroup_frames._store.damage import verify_in_turns
from rlgroup_frames._store.folder import Store, is_store
from rlgroup_frames._store.leases import Lease
from rlgroup_frames._watch.incidents import Sighting, find_due_alerts, find_sightings
from rlgroup_frames._watch.memory import Alert, Incident, Memory, Unsent, open_memory
from rlgroup_frames._watch.sending import LOG, Targets
from rlgroup_frames._watch.unfinished import drop_steps, find_unfinished_steps
from rlgroup_frames._watch.wording import word_closing, word_without_text
from rlgroup_frames._words import make_printable

# After this long without a new byte, the newest step counts as finished.
IDLE_SECONDS = 30 * 60
# The alert target that means: yield the alert to the caller of `watch`.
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
    """Audit growing logs repeatedly, and yield one alert for each problem.

    A problem is a lead that is a warning or an error. It alerts once, and again only if it gets
    clearly worse, or goes away and returns. The store remembers past alerts across restarts.

    Args:
        source: Files, folders, globs or URLs. They need not exist yet.
        out: The store to keep up to date.
        every: Seconds to wait between audits.
        once: Audit once and stop, as in a cron job.
        notify: Apprise URLs to send the alerts to. An alert that cannot be sent is retried after
            each later audit. If you replace a URL, the new one gets the unsent alerts.
        notify_text: Allow notifications to quote text from the logs.
        **options: Any other argument of `audit`.

    Yields:
        Dictionaries with `check`, `severity`, `run_id`, `step`, `message`, `reason` (`new`, `worse`
        or `returned`) and `also`, which lists the other checks that the same problem triggered.

    Raises:
        RlgroupError: If a setting or URL is wrong. With `once`, also if the logs cannot be read.
            Without `once`, that is logged as a warning, and watching continues.

    >>> import polars as pl, tempfile
    >>> import rlgroup_frames as rf
    >>> rows = {"step": [1, 1, 2, 2], "prompt": "p", "reward": [1.0, 0.0, 1.0, float("nan")]}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pl.DataFrame(rows).write_parquet(f"{folder}/log.parquet")
    ...     alerts = list(rf.watch(f"{folder}/log.parquet", out=f"{folder}/audit", once=True))
    >>> [alert["check"] for alert in alerts]
    ['non-finite-reward']
    """
    given = Source.of(source)
    if given.paths is None:
        raise RlgroupError("watch needs the paths of the logs. Give the store as --out.")
    if not 0 < every < 1e9:
        raise RlgroupError(f"--every must be a positive number of seconds, not {every}.")
    own = ("report", "junit", "workers", "ray", "accept_loss", "config", "unset")
    settings = {name: value for name, value in options.items() if name not in own}
    store = Store.at(out)
    store.refuse_foreign()
    config, unset = options.get("config"), options.get("unset", ())
    final, origin = choose_settings(given, config, settings, unset=unset, out=store)
    choose_checks(final)
    announce_file(origin)
    if code := choose_code(final, config, settings):
        options["behaviors"] = {**(options.get("behaviors") or {}), **code}
    targets = Targets([notify] if isinstance(notify, str) else list(notify), with_text=notify_text)
    return _watch_logs(list(given.paths), store, targets, None if once else every, options)


def _watch_logs(
    paths: list[Any], store: Store, targets: Targets, every: float | None, options: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    last_state, last_error, verified = None, None, dict[str, None]()
    while True:
        result, is_idle = None, False
        try:
            files = list(find(paths))
            is_idle = time.time() - max((file.modified for file in files), default=0) > IDLE_SECONDS
            # A file has no stamp if it changed too recently for its timestamp to be trusted.
            if (files, is_idle) != last_state or not all(file.stamp for file in files):
                last_state = (files, is_idle)
                with verify_in_turns(verified):
                    result, last_error = audit(paths, out=store.path, **options), None
        except RlgroupError as error:
            if every is None:
                raise
            if str(error) != last_error:
                last_error = str(error)
                LOG.warning(f"Waiting: {make_printable(last_error)}")
            last_state = None
        if is_store(store.path):
            with open_memory(store) as memory:
                if result:
                    _note_incidents(memory, result, targets, is_idle=is_idle)
                    memory.save(store)
                yield from _deliver_alerts(memory, store, targets)
        if every is None:
            return
        del result
        time.sleep(every)


def _note_incidents(memory: Memory, result: Audit, targets: Targets, *, is_idle: bool) -> None:
    catalog, checks = result._catalog, choose_checks(result._catalog.settings)
    unfinished = {} if is_idle else find_unfinished_steps(catalog)
    seen = list(find_sightings(catalog, checks, result._verdict, unfinished))
    incidents, alerts = find_due_alerts(memory.incidents, seen, is_idle=is_idle)
    if unfinished and alerts:
        # A half-written step can distort findings about earlier steps, so check again without it.
        incidents, alerts = _recheck_finished_steps(catalog, unfinished, memory.incidents)
    memory.incidents = incidents
    for alert, sighting in alerts:
        summary, closing = (
            word_without_text(sighting.lead),
            word_closing(alert, catalog.target.path),
        )
        memory.unsent.append(Unsent(alert, summary, [_CALLER, *targets.names], closing=closing))


def _recheck_finished_steps(
    whole: Catalog, unfinished: dict[str, int], known: list[Incident]
) -> tuple[list[Incident], list[tuple[Alert, Sighting]]]:
    lease, checks = Lease(), choose_checks(whole.settings)
    manifest = drop_steps(whole, unfinished)
    manifest.derived, manifest.plans = whole.derived, whole.plans
    if not any(True for log in manifest.logs for _ in log.step_counts()):
        return known, []
    catalog = Catalog(
        whole.source, Store.temporary(lease), manifest, whole.settings, whole.workers, lease
    )
    verdict = judge(prepare_tables(catalog, list_recipes(checks)), checks)
    return find_due_alerts(
        known, list(find_sightings(catalog, checks, verdict, unfinished)), is_idle=False
    )


def _deliver_alerts(memory: Memory, store: Store, targets: Targets) -> Iterator[dict[str, Any]]:
    """Send the unsent alerts. Each is marked as sent only afterwards, so a kill cannot lose it."""
    for unsent in list(memory.unsent):
        _readdress(unsent, targets)
        # The caller comes last, because it may stop iterating after any alert.
        for name in sorted(unsent.targets, key=lambda name: name == _CALLER):
            if name != _CALLER and not (name in targets.names and targets.send(unsent, name)):
                continue
            try:
                if name == _CALLER:
                    yield msgspec.to_builtins(unsent.alert)
            except GeneratorExit:
                _mark_sent(memory, store, unsent, name)
                raise
            _mark_sent(memory, store, unsent, name)


def _readdress(unsent: Unsent, targets: Targets) -> None:
    """If a notification URL was replaced, address its unsent alert to the new URLs."""
    gone = [name for name in unsent.targets if name not in (_CALLER, *targets.names)]
    new = [name for name in targets.names if name not in (*unsent.targets, *unsent.reached)]
    if gone and new:
        unsent.targets = [name for name in unsent.targets if name not in gone] + new


def _mark_sent(memory: Memory, store: Store, unsent: Unsent, name: str) -> None:
    unsent.targets.remove(name)
    unsent.reached.append(name)
    memory.unsent = [other for other in memory.unsent if other.targets]
    memory.save(store)
