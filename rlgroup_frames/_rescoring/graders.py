"""Load a grader, and turn what it returns into grades. This runs in a process of its own."""

import importlib.util
import json
import math
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._rescoring import lacking
from rlgroup_frames._rescoring.inputs import Rollout
from rlgroup_frames._rescoring.signatures import Caller, Function
from rlgroup_frames._secrets import mask_secrets

MATH_VERIFY = "math-verify"
_TOTALS = ("score", "reward")


class Grade(NamedTuple):
    reward: float | None
    components: dict[str, float] | None = None
    error: str | None = None


_caller: Caller


def load(grader: str | Function) -> str | None:
    """Load the grader for this process. Returns an error message, or None on success."""
    global _caller
    for stream in (1, 2):  # discard what the grader prints
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        function = _import_grader(grader) if isinstance(grader, str) else grader
    except BaseException as error:
        return _describe_error(error)
    try:
        _caller = Caller(function)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def takes_groups() -> bool:
    return _caller.takes_groups


def grade(calls: list[list[Rollout]], journal: str) -> None:
    """Append a line of grades to `journal` after each call, so that a hang loses only that call."""
    with open(journal, "a", encoding="utf-8") as file:
        for rollouts in calls:
            try:
                grades = [_read_grade(value) for value in _caller.call(rollouts)]
            except BaseException as error:
                if lacking.USED and isinstance(error, RlgroupError):
                    raise
                grades = [Grade(None, error=_describe_error(error))] * len(rollouts)
            file.write(json.dumps(grades) + "\n")
            file.flush()


def _import_grader(name: str) -> Function:
    if name == MATH_VERIFY:
        if not importlib.util.find_spec("math_verify"):
            raise ImportError("it needs the extra: pip install 'rlgroup-frames[math-verify]'")
        return _grade_with_math_verify
    path, _, function = name.rpartition(":")
    if not path.endswith(".py"):
        raise ValueError(f"give FILE.py:FUNCTION, or {MATH_VERIFY}")
    spec = importlib.util.spec_from_file_location("rlgroup_grader", path)
    assert spec and spec.loader
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, function)  # type: ignore[no-any-return]


def _grade_with_math_verify(solution_str: str, ground_truth: Any) -> float:
    from math_verify import parse, verify

    if ground_truth is None:
        raise ValueError("the rollout has no reference")
    ground_truth = str(ground_truth)
    boxed = ground_truth if "\\boxed" in ground_truth else f"\\boxed{{{ground_truth.strip('$')}}}"
    if not (expected := parse(boxed)):
        raise ValueError("math-verify cannot parse the reference")
    return float(verify(expected, parse(solution_str)))


def _read_grade(value: Any) -> Grade:
    """Read a number, or a dict of components. Its total is `score` or `reward`, or its sum."""
    if not isinstance(value, Mapping):
        number = _read_number(value)
        return _refuse(value, "no finite number") if number is None else Grade(number)
    parts = {
        str(name): number
        for name, part in value.items()
        if (number := _read_number(part)) is not None
    }
    named = next((name for name in _TOTALS if name in value), None)
    if named and named not in parts:
        return _refuse(value, f"a dict whose `{named}` is not a finite number")
    if not named and (not parts or len(parts) < len(value)):
        others = [name for name in value if str(name) not in parts]
        cause = (
            f"{mask_secrets(repr(others[0])):.40} is not a finite number"
            if others
            else "it is empty"
        )
        return _refuse(
            value, f"a dict with no `score` or `reward`, which cannot be added up since {cause}"
        )
    total = parts.pop(named) if named else math.fsum(parts.values())
    return Grade(total, parts or None)


def _refuse(value: Any, what: str) -> Grade:
    return Grade(None, error=f"it returned {what}: {mask_secrets(repr(value)):.80}")


def _read_number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _describe_error(error: BaseException) -> str:
    return mask_secrets(f"{type(error).__name__}: {error}")[:300].encode(errors="replace").decode()
