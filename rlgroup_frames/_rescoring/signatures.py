"""Call a grader with the arguments that its trainer would give it."""

import asyncio
import inspect
import shlex
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._rescoring import lacking
from rlgroup_frames._rescoring.inputs import Rollout
from rlgroup_frames._words import list_some

Function = Callable[..., Any]

_VERL = ["data_source", "solution_str", "ground_truth", "extra_info"]
_TRL = ["prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"]
_VERIFIERS = ["prompt", "completion", "answer", "info"]
# What reward functions call the dataset's column with the reference.
_REFERENCES = ["solution", "answer", "ground_truth", "reference", "label", "target"]
_SINGULAR = {f"{name}s": name for name in _VERL + _VERIFIERS}
_GROUP_PARAMETERS = {"completions", "completion_ids", "solution_strs"}
# Graders with these parameters need objects that exist only inside the trainer.
_REFUSED = {
    "a `trace` of verifiers": {"trace"},
    "a `parser` of verifiers": {"parser"},
    "slime's `args` and `sample`": {"args", "sample"},
    "slime's `args` and `samples`": {"args", "samples"},
}
_SUPPORTED = (
    "verl's (data_source, solution_str, ground_truth, extra_info), TRL's (completions, **kwargs), "
    "or (response, reference)"
)


class Caller:
    """Works out a grader's arguments from its signature. Raises `TypeError` if it cannot."""

    def __init__(self, function: Function) -> None:
        every = inspect.signature(function).parameters.values()
        named = [p for p in every if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        names = {p.name for p in named}
        required = [p.name for p in named if p.default is p.empty]
        kwargs = next((p.name for p in every if p.kind is p.VAR_KEYWORD), None)
        for what, marks in _REFUSED.items():
            if marks <= set(required):
                raise TypeError(
                    f"it takes {what}, which no log holds. Wrap it in a function that takes "
                    + _SUPPORTED
                )
        self._function, self._takes_any = function, kwargs is not None
        self.takes_groups = bool(names & _GROUP_PARAMETERS)
        self._read = lacking.find_keys_read(function, kwargs) if kwargs else []
        self._required, self._positional = required, list[str]()
        if names & {"solution_str", "solution_strs"}:
            usual = [f"{name}s" for name in _VERL] if self.takes_groups else _VERL
        elif self.takes_groups:
            usual = _TRL
        elif ("completion" in names and (kwargs or len(names) != 2 or "info" in names)) or (
            "prompt" in names and names & {"completion", "response"}
        ):
            usual = _VERIFIERS
        elif len(every) in (2, 3, 4):
            self._positional = _VERL[1:3] if len(required) <= 2 else _VERL[: len(required)]
            if required[:1] == ["completion"]:
                self._positional[0] = "completion"
            usual, self._required = [], []
            names -= {p.name for p in named[: len(self._positional)]}
        else:
            raise TypeError(f"it must take {_SUPPORTED}")
        self._names = names
        self._always = [name for name in usual if kwargs or name in names]
        if usual is _TRL:  # TRL passes every dataset column, so these may be columns too
            self._always += [p.name for p in named if p.default is None]

    def call(self, rollouts: list[Rollout]) -> list[Any]:
        """Get a result for each rollout. Raises `RlgroupError` if a missing field is used."""
        lacking.USED.clear()
        try:
            result = self._call_in_either_form(rollouts)
            if not self.takes_groups:
                return [result]
            if isinstance(result, str | Mapping) or len(values := list(result)) != len(rollouts):
                raise ValueError("it must return one reward for each completion")
            return values
        finally:
            if lacking.USED:
                raise RlgroupError(_explain_missing_field(lacking.USED[0], rollouts[0]))

    def _call_in_either_form(self, rollouts: list[Rollout]) -> Any:
        """Pass a completion as it was logged (text or messages). If that fails, try the other."""
        as_messages = not self._positional and any(r.message_spans for r in rollouts)
        try:
            return self._call(rollouts, as_messages)
        except (TypeError, AttributeError) as error:
            takes_messages = {"completion", "completions"} & {*self._names, *self._positional}
            if not takes_messages or (
                as_messages and any(len(r.build_messages("response")) > 1 for r in rollouts)
            ):
                raise
            try:
                return self._call(rollouts, not as_messages)
            except Exception:
                raise error from None

    def _call(self, rollouts: list[Rollout], as_messages: bool) -> Any:
        known, absent = rollouts[0].known_fields, list[str]()

        def find(name: str) -> Any:
            if name == "trainer_state":
                return lacking.TrainerState(rollouts[0].fields)
            if name in ("log_extra", "log_metric"):
                return lambda *_, **__: None
            if self.takes_groups and (name not in known or name in ("prompts", "completions")):
                name = _SINGULAR.get(name, name)
            values = [_find_value(name, rollout, as_messages) for rollout in rollouts]
            if type(values[0]) is lacking.LackingField:
                absent.append(name)
                if name in self._read:
                    return values[0]
            return values if self.takes_groups else values[0]

        logged = {name for rollout in rollouts for name in rollout.fields}
        logged |= set(_REFERENCES if "reference" in known else ())
        offered = logged if self._takes_any and self.takes_groups else logged & self._names
        # Leave out a known key that these rollouts lack, so that `kwargs.get` gives its default.
        read = [name for name in self._read if name in logged or name not in known]
        always = [name for name in self._always if name in logged or name not in known]
        usual = [name for name in self._always if name in _VERL]
        names = dict.fromkeys([*self._required, *always, *usual, *read, *sorted(offered)])
        arguments = [find(name) for name in self._positional]
        keywords = {name: find(name) for name in names}
        try:
            result = self._function(*arguments, **keywords)
            return asyncio.run(result) if inspect.iscoroutine(result) else result
        except TypeError as error:
            if lacking.LackingField.__name__ in str(error):  # a function written in C refused it
                lacking.USED.extend(absent)
            raise


def _find_value(name: str, rollout: Rollout, as_messages: bool) -> Any:
    """The value for one parameter. It is a copy, because a grader may change it."""
    if name in ("solution_str", "response"):
        return rollout.texts["response"]
    if name in ("prompt", "completion"):
        side = "prompt" if name == "prompt" else "response"
        return rollout.build_messages(side) if as_messages else rollout.texts[side]
    if name in ("extra_info", "info"):
        info = lacking.Info(deepcopy(rollout.info))
        info.known = rollout.known_info
        return info
    is_reference = name == "ground_truth" or name not in rollout.known_fields
    if name in _REFERENCES and is_reference and "reference" in rollout.known_fields:
        name = "reference"
    if name in rollout.known_fields:
        return deepcopy(rollout.fields.get(name))
    return lacking.LackingField("reference" if name == "ground_truth" else name)


def _explain_missing_field(name: str, rollout: Rollout) -> str:
    def flag(source: str) -> str:
        return f"--field {shlex.quote(f'{name}={source}')}"

    has = list_some(sorted(rollout.fields), 20) or "no other field"
    advice = f"If the trainer did not pass it either, use {flag('none')}. "
    return (
        f"The grader uses `{name}`, which the log lacks, so its rewards would be wrong. Give one "
        f"value for all rollouts with {flag('text:VALUE')} or {flag('json:VALUE')}, or name a "
        f"logged field with {flag('FIELD')}. {'' if '.' in name else advice}The log has: {has}."
    )
