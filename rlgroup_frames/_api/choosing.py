"""Choose a command's settings. Arguments override a settings file, which overrides the store."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from shlex import quote
from typing import Any

from msgspec.structs import replace

from rlgroup_frames._api.opening import Source
from rlgroup_frames._api.own_code import Code, load_code
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._ingest.overrides import check_columns
from rlgroup_frames._settings import (
    JUDGING,
    PARSING,
    STORED_VALUES,
    Origin,
    Settings,
    is_code,
    load_settings,
)
from rlgroup_frames._store.folder import Store

Config = str | os.PathLike[str] | bool | None
_BEHAVIOR_SETTINGS = ("patterns", "behaviors")
# The command line prints what is logged here.
_LOG = logging.getLogger("rlgroup_frames.settings")


def choose_settings(
    source: Source,
    config: Config,
    arguments: Mapping[str, Any],
    *,
    unset: Iterable[str] = (),
    out: Store | None = None,
    runs_checks: bool = True,
) -> tuple[Settings, Origin]:
    """Combine the settings, and record where each came from.

    `unset` resets settings that the store or the file gives. Arguments that are None are ignored.
    `runs_checks` is False for commands that only read, which skip a found file's code silently.
    """
    unset = [unset] if isinstance(unset, str) else unset
    unset = [name if "." in name else name.replace("-", "_") for name in unset]
    arguments = {name: value for name, value in arguments.items() if value is not None}
    before = _recall_settings(source, out)
    file, in_file = load_settings(config)
    if config is True and file and "behaviors" in in_file:
        in_file["behaviors"] = _drop_code(file, in_file["behaviors"], unset, arguments, runs_checks)
    settings = before.override(in_file)
    if config is True and file:
        # The user did not name this file, so it may not run code or turn off `no_text`.
        settings = replace(settings, no_text=settings.no_text or before.no_text)
        if in_file.get("sql_checks"):
            if runs_checks and "sql_checks" not in [*unset, *arguments]:
                raise _refuse_code(file, "lists SQL checks", "sql_checks")
            settings = settings.without_code()
    if "sql_checks" in unset:
        settings = settings.without_code()
    settings = settings.without(unset).override(arguments)
    if source.run or source.store:
        _refuse_to_parse_again(before, settings)
        may_add_text = settings.no_text or "no_text" in [*unset, *arguments]
        if out and not may_add_text and out.manifest().settings.no_text:
            raise RlgroupError(
                f"{out.path} keeps no text, but this source contains text. Audit the original "
                "logs instead, or add --unset no_text."
            )
    else:
        check_columns(settings)
    typed, filed = (_list_behavior_names(given) for given in (arguments, in_file))
    from_file, from_store = list[str](), list[str]()
    for name in settings.list_changed():
        if name in _BEHAVIOR_SETTINGS:  # each behavior can have a different origin
            every = list(getattr(settings, name))
            for names, own in (
                (from_file, [one for one in every if one in filed - typed]),
                (from_store, [one for one in every if one not in filed | typed]),
            ):
                names += [name] if own == every else [f"{name}.{one}" for one in own]
        elif name not in arguments:
            (from_file if name in in_file else from_store).append(name)
    return settings, Origin(
        file=str(file.absolute()) if file else None,
        from_file=from_file,
        from_store=[] if source.run else from_store,
    )


def _list_behavior_names(given: Mapping[str, Any]) -> set[str]:
    return {name for setting in _BEHAVIOR_SETTINGS for name in given.get(setting) or {}}


def choose_code(
    settings: Settings, config: Config, arguments: Mapping[str, Any]
) -> dict[str, Code]:
    """Load the behaviors that are code, from the arguments and from a file that the user named."""
    in_file = {} if config is True else load_settings(config)[1]
    given = {**in_file.get("behaviors", {}), **(arguments.get("behaviors") or {})}
    return {
        name: load_code(name, behavior)
        for name, behavior in given.items()
        if is_code(behavior) and settings.behaviors.get(name) == STORED_VALUES
    }


def _drop_code(
    file: Path,
    behaviors: dict[str, str],
    unset: list[str],
    arguments: Mapping[str, Any],
    refuses: bool,
) -> dict[str, str]:
    """Drop the behaviors that are code from a settings file that the user did not name.

    With `refuses`, such a behavior is an error unless the user has unset or replaced it.
    """
    listed = Settings().override({"behaviors": behaviors}).without(unset).behaviors
    for name in listed if refuses else ():
        if is_code(behaviors[name]) and name not in arguments.get("behaviors", ()):
            raise _refuse_code(file, f"gives code for the behavior {name}", f"behaviors.{name}")
    return {name: behavior for name, behavior in behaviors.items() if not is_code(behavior)}


def announce_file(origin: Origin) -> None:
    """Say which settings file is in use. An audit says so in its own output."""
    if origin.file:
        _LOG.info("Using the settings in %s", os.path.relpath(origin.file))


def _recall_settings(source: Source, out: Store | None) -> Settings:
    # Settings for checks are not remembered, so that an old `ignore` cannot hide a new fault.
    kept = out.manifest().settings.without(JUDGING) if out else Settings()
    if source.run:
        own = source.run.catalog.settings
    elif source.store:
        own = source.store.manifest().settings.without_code()
    else:
        return kept
    both = kept.override({"patterns": own.patterns, "behaviors": own.behaviors})
    return replace(own, patterns=both.patterns, behaviors=both.behaviors)


def _refuse_code(file: Path, what: str, setting: str) -> RlgroupError:
    shown = os.path.relpath(file)
    return RlgroupError(
        f"{shown} {what}. Code runs only from a file that you name. If you trust this file, add "
        f"--config {quote(shown)}. To skip the code, add --unset {quote(setting)}."
    )


def _refuse_to_parse_again(before: Settings, settings: Settings) -> None:
    for name in PARSING:
        if getattr(settings, name) != getattr(before, name):
            raise RlgroupError(
                f"Changing `{name}` needs the logs, not their store. Run "
                "`rlgroup audit LOGS --out DIR`, with the store as DIR."
            )
