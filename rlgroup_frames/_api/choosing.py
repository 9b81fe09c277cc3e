"""Choose the settings of one command: a store's own, then a file's, then the arguments."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from shlex import quote
from typing import Any

from msgspec.structs import replace

from rlgroup_frames._api.opening import Source
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._ingest.overrides import check_columns
from rlgroup_frames._settings import JUDGING, PARSING, Origin, Settings, load_settings
from rlgroup_frames._store.folder import Store

Config = str | os.PathLike[str] | bool | None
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
    """`unset` drops what the store and the file say of a setting. None is no argument."""
    unset = [unset] if isinstance(unset, str) else unset
    unset = [name if "." in name else name.replace("-", "_") for name in unset]
    arguments = {name: value for name, value in arguments.items() if value is not None}
    before = _settings_before(source, out)
    file, in_file = load_settings(config)
    settings = before.updated(in_file)
    if config is True and file:
        # Anyone may have put the file there, so it neither runs code nor lets text into a store.
        settings = replace(settings, no_text=settings.no_text or before.no_text)
        if in_file.get("sql_checks"):
            if runs_checks and "sql_checks" not in [*unset, *arguments]:
                raise _not_named(file)
            settings = settings.without_code()
    if "sql_checks" in unset:
        settings = settings.without_code()
    settings = settings.without(unset).updated(arguments)
    if source.run or source.store:
        _refuse_to_parse_again(before, settings)
        may_add_text = settings.no_text or "no_text" in [*unset, *arguments]
        if out and not may_add_text and out.manifest().settings.no_text:
            raise RlgroupError(
                f"{out.path} keeps no text, and this source has it. Audit the logs themselves, or "
                "add --unset no_text."
            )
    else:
        check_columns(settings)
    changed = [name for name in settings.changed() if name not in arguments]
    return settings, Origin(
        file=str(file.absolute()) if file else None,
        from_file=[name for name in changed if name in in_file],
        from_store=[name for name in changed if name not in in_file and not source.run],
    )


def announce_file(origin: Origin) -> None:
    """Name the settings file, for a command whose result has no place for it."""
    if origin.file:
        _LOG.info("Using the settings in %s", os.path.relpath(origin.file))


def _settings_before(source: Source, out: Store | None) -> Settings:
    if source.run:
        return source.run.catalog.settings
    if source.store:
        return source.store.manifest().settings.without_code()
    # How new logs are judged is said anew each time, so that no old choice hides a new fault.
    return out.manifest().settings.without(JUDGING) if out else Settings()


def _not_named(file: Path) -> RlgroupError:
    shown = os.path.relpath(file)
    return RlgroupError(
        f"{shown} lists SQL checks, which run only from a file that you name. If you trust it, add "
        f"--config {quote(shown)}. To go without them, add --unset sql_checks."
    )


def _refuse_to_parse_again(before: Settings, settings: Settings) -> None:
    for name in PARSING:
        if getattr(settings, name) != getattr(before, name):
            raise RlgroupError(
                f"Changing `{name}` needs the logs, not their store. Audit the logs again, "
                "with the store as --out."
            )
