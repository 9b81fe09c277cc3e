"""Settings, and the TOML files that they come from."""

import math
import os
import re
import tomllib
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import polars as pl

from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._transforms.answer_rules import FORMS
from rlgroup_frames._transforms.presets import get_estimator

Severity = Literal["error", "warning", "info"]
SEVERITIES: list[Severity] = ["error", "warning", "info"]
# The settings that decide what a store holds.
PARSING = ["format", "columns", "no_text", "all_tokens"]
# The settings that decide which tables are derived from the stored rows, and how.
INTERPRETING = [
    "group_by",
    "reward_range",
    "reward_weights",
    "estimator",
    "metric",
    "success_threshold",
    "answer_form",
    "length_cap",
    "patterns",
    "behaviors",
    "tool_error",
    "sampled",
]
# The settings that decide which checks run, and what fails the audit.
JUDGING = ["ignore", "select", "fail_on", "only_new", "severity", "thresholds", "sql_checks"]
# In `behaviors`: the prefix of a logged field, and the placeholder for a behavior that came from
# code or from `ask`. The store keeps such a behavior's values, but never its code.
FIELD, STORED_VALUES = "field:", "stored:values"


class Origin(msgspec.Struct):
    """Which settings came from a settings file, and which the store remembered."""

    file: str | None = None
    from_file: list[str] = []
    from_store: list[str] = []


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that decides an audit's result. `docs/settings.md` lists them all."""

    # Parsing.
    format: str | None = None
    columns: dict[str, str] = {}
    no_text: bool = False
    all_tokens: bool = False
    # Storage.
    compress: bool = False
    # Interpretation.
    group_by: str = "auto"
    reward_range: tuple[float, float] | None = None
    reward_weights: dict[str, float] = {}
    estimator: str | None = None
    metric: str | None = None
    success_threshold: float = 1.0
    answer_form: str | None = None
    length_cap: Annotated[int, msgspec.Meta(ge=0)] | None = None
    patterns: dict[str, str] = {}
    behaviors: dict[str, str] = {}
    tool_error: str | None = None
    sampled: bool | None = None
    # Checks.
    select: list[str] = []
    ignore: list[str] = []
    severity: dict[str, Severity] = {}
    thresholds: dict[str, float] = {}
    sql_checks: list[str] = []
    fail_on: Literal["error", "warning", "info", "never"] = "error"
    only_new: bool = False

    def override(self, changes: Mapping[str, Any]) -> "Settings":
        """Copy these settings with `changes` applied. A value of None is ignored.

        New columns, patterns and behaviors are added to the existing ones.
        """
        given = {key.replace("-", "_"): value for key, value in changes.items()}
        for key in given:
            if key not in self.__struct_fields__:
                raise make_unknown_error("setting", key, self.__struct_fields__)
        given = {key: value for key, value in given.items() if value is not None}
        given |= self._add_behaviors(given.get("patterns", {}), given.get("behaviors", {}))
        try:
            settings = msgspec.convert(msgspec.structs.asdict(self) | given, Settings)
        except msgspec.ValidationError as error:
            raise RlgroupError(f"Invalid setting: {str(error).replace('$.', '')}.") from None
        settings._validate()
        kept = {name: how for name, how in self.columns.items() if name not in settings.columns}
        return msgspec.structs.replace(settings, columns=kept | settings.columns)

    def _add_behaviors(self, patterns: Any, behaviors: Any) -> dict[str, dict[str, Any]]:
        """Merge in new `patterns` and `behaviors`, so that each name is in just one of the two.

        Regular expressions go to `patterns`. Code is replaced by `STORED_VALUES`.
        """
        if not (isinstance(patterns, Mapping) and isinstance(behaviors, Mapping)):
            raise RlgroupError("Give patterns and behaviors by name, as in {'polite': 'please'}.")
        matched, others = dict(patterns), {}
        for name, definition in behaviors.items():
            if is_code(definition) or definition == STORED_VALUES:
                others[name] = STORED_VALUES
            elif not isinstance(definition, str) or definition.endswith(".py"):
                raise RlgroupError(
                    f"The behavior {name} must be a regular expression (a string), field:NAME, "
                    "FILE.py:FUNCTION, a function or a Polars expression."
                )
            else:
                (others if definition.startswith(FIELD) else matched)[name] = definition
        if any(not isinstance(name, str) or not name.strip() for name in [*matched, *others]):
            raise RlgroupError("Each behavior's name must be a non-empty string.")
        return {
            "patterns": _drop_names(self.patterns | matched, others),
            "behaviors": _drop_names(self.behaviors, matched) | others,
        }

    def list_behaviors(self) -> list[str]:
        """The names of the user's own patterns and behaviors."""
        return [*self.patterns, *self.behaviors]

    def list_changed(self) -> list[str]:
        """The settings that are not at their defaults, with those that can hide a finding first."""
        defaults = Settings()
        names = dict.fromkeys([*JUDGING, *self.__struct_fields__])
        return [name for name in names if getattr(self, name) != getattr(defaults, name)]

    def without_code(self) -> "Settings":
        """Copy these settings without the user's SQL checks, or any setting that names one."""
        own = {check_name(Path(path)) for path in self.sql_checks}
        return msgspec.structs.replace(
            self,
            sql_checks=[],
            select=[name for name in self.select if name not in own],
            ignore=[name for name in self.ignore if name not in own],
            severity={name: level for name, level in self.severity.items() if name not in own},
        )

    def without(self, names: Iterable[str]) -> "Settings":
        """Copy these settings with `names` reset. `behaviors.NAME` drops one behavior."""
        defaults, changes, dropped = msgspec.structs.asdict(Settings()), {}, []
        for given in names:
            name, _, behavior = given.partition(".")
            if behavior and name in ("behaviors", "patterns"):
                dropped.append(behavior)
            elif name == "behaviors":
                dropped += self.list_behaviors()
            elif (name := given.replace("-", "_")) in defaults:
                changes[name] = defaults[name]
            else:
                raise make_unknown_error("setting", name, defaults)
        left = {
            name: _drop_names(getattr(self, name), dropped) for name in ("patterns", "behaviors")
        }
        return msgspec.structs.replace(self, **(left | changes))

    def _validate(self) -> None:
        numbers = [*self.reward_weights.values(), *(self.reward_range or ())]
        if not all(map(math.isfinite, [*numbers, self.success_threshold])):
            raise RlgroupError("Reward weights, range and success threshold must be finite.")
        if self.reward_range and self.reward_range[0] >= self.reward_range[1]:
            low, high = self.reward_range
            raise RlgroupError(f"The reward range must go from low to high, not {low} to {high}.")
        if self.estimator:
            get_estimator(self.estimator)
        forms = ["auto", *FORMS, "logged"]
        if self.answer_form is not None and self.answer_form not in forms:
            raise make_unknown_error("answer form", self.answer_form, forms)
        for name, pattern in [*self.patterns.items(), ("tool_error", self.tool_error or "")]:
            try:
                pl.Series([""]).str.contains(pattern)
            except pl.exceptions.PolarsError as error:
                cause = re.search(r"error: (.*)", str(error).partition("\n")[2])
                raise RlgroupError(
                    f"The pattern {name} is not a valid regular expression: "
                    f"{cause[1] if cause else pattern}."
                ) from None
        kind, _, size = self.group_by.partition(":")
        if kind in ("position", "cycle") and not re.fullmatch(r"[1-9][0-9]{0,8}", size):
            raise RlgroupError(f"Grouping by {kind} needs a positive number, as in {kind}:8.")


def is_code(behavior: object) -> bool:
    """Whether a behavior is a function, a Polars expression or `FILE.py:FUNCTION`."""
    if isinstance(behavior, str):
        return bool(re.search(r"(?<!\\)\.py:\w+$", behavior)) and not behavior.startswith(FIELD)
    return callable(behavior) or isinstance(behavior, pl.Expr)


def _drop_names(by_name: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in by_name.items() if name not in names}


def check_name(path: Path) -> str:
    """The name of the check in a SQL file."""
    return re.sub(r"[\W_]+", "-", path.stem.lower())


def load_settings(
    config: str | os.PathLike[str] | bool | None,
) -> tuple[Path | None, dict[str, Any]]:
    """Read a settings file, and return its path and its settings.

    If `config` is True, use the nearest `rlgroup.toml`, or `pyproject.toml` with `[tool.rlgroup]`.
    """
    if config is not True:
        return (Path(config), _load_file(Path(config)) or {}) if config else (None, {})
    for folder in [Path.cwd(), *Path.cwd().parents]:
        for candidate in (folder / "rlgroup.toml", folder / "pyproject.toml"):
            if candidate.is_file() and (found := _load_file(candidate)) is not None:
                return candidate, found
    return None, {}


def _load_file(path: Path) -> dict[str, Any] | None:
    """Returns None for a `pyproject.toml` without `[tool.rlgroup]`."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        table = document.get("tool", {}).get("rlgroup")
        if table is None and path.name == "pyproject.toml":
            return None
        table = document if table is None else table
        values = {key.replace("-", "_"): value for key, value in table.items()}
        checks = Settings().override(values).sql_checks
    except (OSError, ValueError, AttributeError) as error:
        raise RlgroupError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if checks:
        values["sql_checks"] = [str(path.parent.absolute() / name) for name in checks]
    for name, behavior in values.get("behaviors", {}).items():
        if is_code(behavior):
            values["behaviors"][name] = str(path.parent.absolute() / os.path.expanduser(behavior))
    return values
