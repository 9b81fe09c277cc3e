"""Load a grader, and call it as verl or TRL would. This runs in a process of its own."""

import asyncio
import importlib.util
import inspect
import json
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rlgroup_frames._secrets import mask_secrets

MATH_VERIFY = "math-verify"
# What TRL's reward functions call the dataset's column with the reference.
_REFERENCE_NAMES = ("solution", "answer", "ground_truth", "reference", "label", "target")
_TOTALS = ("score", "reward")

Function = Callable[..., Any]


class Rollout(NamedTuple):
    """What a grader may ask for."""

    prompt: str | None
    response: str | None
    reference: str | None
    data_source: str | None
    # The log's other fields, as JSON.
    extra: str | None
    reference_is_json: bool | None

    @property
    def truth(self) -> Any:
        """The reference as the log held it."""
        if self.reference and self.reference_is_json:
            return json.loads(self.reference)
        return self.reference


class Grade(NamedTuple):
    reward: float | None
    components: dict[str, float] | None = None
    error: str | None = None


_function: Function
# Whether a TRL function has turned out to want lists of messages.
_conversational = False


def load(grader: str | Function) -> str | None:
    """Make this the process's grader. Returns what is wrong with it, if anything."""
    global _function
    for stream in (1, 2):  # what a grader prints is no result
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        _function = _imported(grader) if isinstance(grader, str) else grader
        names = inspect.signature(_function).parameters
    except BaseException as error:
        return _described(error)
    if not names.keys() & {"completions", "solution_str"} and len(names) not in (2, 3, 4):
        return (
            "it must take verl's (data_source, solution_str, ground_truth, extra_info), TRL's "
            "(completions, **kwargs), or (response, reference)"
        )
    return None


def takes_groups() -> bool:
    return "completions" in inspect.signature(_function).parameters


def grade(calls: list[list[Rollout]], journal: str) -> None:
    """Write a line of grades after each call, so that a hang costs only that call."""
    with open(journal, "a", encoding="utf-8") as file:
        for rollouts in calls:
            try:
                values = _as_trl(rollouts) if takes_groups() else [_as_verl(*rollouts)]
                grades = [_grade(value) for value in values]
            except BaseException as error:
                grades = [Grade(None, error=_described(error))] * len(rollouts)
            file.write(json.dumps(grades) + "\n")
            file.flush()


def _imported(name: str) -> Function:
    if name == MATH_VERIFY:
        if not importlib.util.find_spec("math_verify"):
            raise ImportError("it needs the extra: pip install 'rlgroup-frames[math-verify]'")
        return _math_verify
    path, _, function = name.rpartition(":")
    if not path.endswith(".py"):
        raise ValueError(f"give FILE.py:FUNCTION, or {MATH_VERIFY}")
    spec = importlib.util.spec_from_file_location("rlgroup_grader", path)
    assert spec and spec.loader
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, function)  # type: ignore[no-any-return]


def _math_verify(solution_str: str, ground_truth: Any) -> float:
    from math_verify import parse, verify

    if ground_truth is None:
        raise ValueError("the rollout has no reference")
    ground_truth = str(ground_truth)
    boxed = ground_truth if "\\boxed" in ground_truth else f"\\boxed{{{ground_truth.strip('$')}}}"
    if not (expected := parse(boxed)):
        raise ValueError("math-verify cannot parse the reference")
    return float(verify(expected, parse(solution_str)))


def _as_verl(rollout: Rollout) -> Any:
    extra = json.loads(rollout.extra or "{}")
    known = {
        "data_source": rollout.data_source,
        "solution_str": rollout.response,
        "ground_truth": rollout.truth,
        "extra_info": extra["extra_info"] if isinstance(extra.get("extra_info"), dict) else extra,
    }
    parameters = inspect.signature(_function).parameters
    if "solution_str" in parameters:
        return _called(_function(**_accepted(known)))
    required = [
        p for p in parameters.values() if p.default is p.empty and p.kind is not p.VAR_KEYWORD
    ]
    values = list(known.values())
    return _called(_function(*(values[1:3] if len(required) <= 2 else values[: len(required)])))


def _as_trl(rollouts: list[Rollout]) -> list[Any]:
    global _conversational
    extras = [json.loads(rollout.extra or "{}") for rollout in rollouts]
    columns = {name: [rollout.truth for rollout in rollouts] for name in _REFERENCE_NAMES}
    columns["data_source"] = [rollout.data_source for rollout in rollouts]
    columns |= {name: [extra.get(name) for extra in extras] for name in extras[0]}

    def call(as_messages: bool) -> Any:
        def said(role: str, text: str | None) -> Any:
            return [{"role": role, "content": text}] if as_messages else text

        prompts = [said("user", rollout.prompt) for rollout in rollouts]
        completions = [said("assistant", rollout.response) for rollout in rollouts]
        return _called(
            _function(**_accepted(columns | {"prompts": prompts, "completions": completions}))
        )

    try:
        values = call(_conversational)
    except (TypeError, AttributeError, IndexError) as error:
        # TRL logs text either way, so only the function knows which it was written for.
        try:
            values = call(not _conversational)
        except Exception:
            raise error from None
        _conversational = not _conversational
    if isinstance(values, str | Mapping) or len(values := list(values)) != len(rollouts):
        raise ValueError("it must return one reward for each completion")
    return list(values)


def _accepted(arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(_function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _called(result: Any) -> Any:
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _grade(value: Any) -> Grade:
    """A number, or components: their `score` or `reward` is the total, or else their sum."""
    if not isinstance(value, Mapping):
        number = _number(value)
        return Grade(number, error=None if number is not None else f"it returned {value!r:.80}")
    parts = {
        str(name): number for name, part in value.items() if (number := _number(part)) is not None
    }
    named = next((name for name in _TOTALS if name in value), None)
    if not parts or (named and named not in parts) or (not named and len(parts) < len(value)):
        return Grade(None, error=f"it returned {value!r:.80}")
    total = parts.pop(named) if named else math.fsum(parts.values())
    return Grade(total, parts or None)


def _number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _described(error: BaseException) -> str:
    return mask_secrets(f"{type(error).__name__}: {error}")[:300].encode(errors="replace").decode()
