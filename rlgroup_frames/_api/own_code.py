"""Run the behaviors that are code: functions of one rollout, and Polars expressions."""

import numbers
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from rlgroup_frames._api.rollout import Rollout, make_rollouts
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._engine.registry import RECIPES, empty
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._report.progress import show_progress
from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._tables.runs import count_with_value
from rlgroup_frames._tables.texts import add_policy_text
from rlgroup_frames._transforms.frames import IDENTITY
from rlgroup_frames._words import shorten

Function = Callable[[Rollout], object]
# A behavior as a user gives it.
Behavior = str | pl.Expr | Function
_RESULTS: dict[str, Any] = {"key": pl.UInt64, "value": pl.Float64, "quote": pl.String}


@dataclass
class OwnFunction:
    """A user's function, and its results since it was loaded.

    Results are not cached between commands, because the code or data that the function uses may
    have changed. `watch` keeps this object, and so calls the function only once per rollout.
    """

    function: Function
    results: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_RESULTS))

    def __call__(self, rollout: Rollout) -> object:
        return self.function(rollout)


Code = OwnFunction | pl.Expr


def load_code(name: str, behavior: Behavior) -> Code:
    if isinstance(behavior, OwnFunction | pl.Expr):
        return behavior
    if not isinstance(behavior, str):
        return OwnFunction(behavior)
    path, _, function = behavior.rpartition(":")
    if not os.path.isfile(path := os.path.abspath(os.path.expanduser(path))):
        raise RlgroupError(f"The behavior {name} names {path}, which is not a file.")
    if (folder := os.path.dirname(path)) not in sys.path:
        sys.path.append(folder)
    try:
        # Not an import, which could use stale bytecode if the file was edited a moment ago.
        with redirect_stdout(sys.stderr):
            found = runpy.run_path(path).get(function)
    except (Exception, SystemExit) as error:
        raise RlgroupError(
            f"{path} cannot be loaded. It raised {_describe_error(error)}."
        ) from error
    if not (callable(found) or isinstance(found, pl.Expr)):
        raise RlgroupError(f"{path} has no function named {function}, for the behavior {name}.")
    return load_code(name, found)


def run_code(catalog: Catalog, code: dict[str, Code]) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield each behavior's name, and every rollout's `IDENTITY`, `value` and `quote`."""
    if functions := {name: one for name, one in code.items() if isinstance(one, OwnFunction)}:
        with redirect_stdout(sys.stderr):  # keep their prints out of --json output
            _call_on_new_rollouts(catalog, functions)
    for name, one in code.items():
        if isinstance(one, pl.Expr):
            rows = _evaluate(catalog, name, one)
        else:
            rows = catalog.frame("rollout_keys").join(one.results, "key", maintain_order="left")
        # If every result is a quote or None, as from `re.search`, then None means "no".
        if 0 < rows["quote"].count() == rows["value"].count():
            rows = rows.with_columns(pl.col("value").fill_null(0))
        yield name, rows


def _evaluate(catalog: Catalog, name: str, expression: pl.Expr) -> pl.DataFrame:
    rollouts, given = add_policy_text(catalog["rollouts"]), pl.col("_given")
    try:
        rows = rollouts.with_columns(_given=expression).select(*IDENTITY, given).collect()
    except pl.exceptions.PolarsError as error:
        cause = mask_secrets(str(error).partition("\n")[0])
        raise RlgroupError(f"The expression of the behavior {name} failed: {cause}") from error
    dtype = rows.schema["_given"]
    if dtype == pl.String:
        return rows.with_columns(value=given != "", quote=pl.when(given != "").then(given))
    if not (dtype.is_numeric() or dtype == pl.Boolean):
        raise RlgroupError(f"The behavior {name} must give booleans, numbers or text, not {dtype}.")
    return rows.with_columns(value=given, quote=pl.lit(None, pl.String))


def _call_on_new_rollouts(catalog: Catalog, functions: dict[str, OwnFunction]) -> None:
    tables = ["rollouts", "tool_calls", "rollout_keys"]
    catalog.prepare(RECIPES[name] for name in [*tables, "coverage"])
    has_text = not catalog.settings.no_text and count_with_value(catalog, "response_key") > 0
    done = pl.concat(one.results["key"] for one in functions.values()).value_counts()
    done = done.filter(count=len(functions))
    found = {name: [one.results] for name, one in functions.items()}
    with show_progress(count_with_value(catalog, "source_line"), "Measuring") as advance:
        for files, call_files, key_files in zip(
            *map(catalog.files_by_partition, tables), strict=True
        ):
            keys = catalog.lease.scan(key_files).collect() if key_files else empty("rollout_keys")
            new = keys.join(done, "key", "anti").unique("key").select(*IDENTITY, "key")
            calls = catalog.lease.scan(call_files) if call_files else empty("tool_calls").lazy()
            for file in files if len(new) else ():
                rows = pl.read_parquet(file, glob=False)
                rows = rows.join(new, IDENTITY, nulls_equal=True, maintain_order="left")
                results = {name: list[tuple[Any, ...]]() for name in functions}
                for n, rollout in enumerate(make_rollouts(rows, calls, has_text=has_text)):
                    for name, function in functions.items():
                        results[name].append(_call(name, function, rollout, rows, n))
                for name, own in results.items():
                    values = pl.DataFrame(own, list(_RESULTS.items())[1:], orient="row")
                    found[name].append(rows.select("key").hstack(values))
                advance(len(rows))
    for name, one in functions.items():
        one.results = pl.concat(found[name]).unique("key", keep="last")


def _call(
    name: str, own: OwnFunction, rollout: Rollout, rows: pl.DataFrame, number: int
) -> tuple[float | None, str | None]:
    """Call a function on row `number` of `rows`, and return its value and quote."""
    try:
        return _read_result(own.function(rollout))
    except (Exception, SystemExit) as error:
        row = rows.row(number, named=True)
        where = (
            f"{shorten(row['rollout_id'], 80)} ({row['source_file']}, line {row['source_line']})"
        )
        hint = " The run holds no text." * (rollout.policy_text is None)
        raise RlgroupError(
            f"The behavior {name} failed on the rollout {mask_secrets(where)} with "
            f"{_describe_error(error)}.{hint}"
        ) from error


def _read_result(result: object) -> tuple[float | None, str | None]:
    if result is None:
        return None, None
    if isinstance(result, re.Match):
        return 1.0, _read_result(result.group())[1]
    if isinstance(result, str):
        return float(bool(result)), result.encode(errors="replace").decode() or None
    if isinstance(result, numbers.Real | np.bool_):
        return float(result), None
    raise TypeError(
        f"it must return a bool, a number, a quote or None, not {type(result).__name__}"
    )


def _describe_error(error: BaseException) -> str:
    """An error, and the line of the user's code that it came from."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename not in (__file__, "<frozen runpy>")]
    own = [frame for frame in theirs if frame.filename == theirs[0].filename]
    place = f", at {own[-1].filename}, line {own[-1].lineno}" if own else ""
    return shorten(mask_secrets(f"{type(error).__name__}: {error}"), 300) + place
