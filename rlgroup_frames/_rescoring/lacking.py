"""Placeholders for values that the log lacks.

A grader may accept such a value and never use it, which is fine. If it does use one, its rewards
would be wrong, so the placeholder records the name and stops the call.
"""

import dis
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NoReturn

# The missing values that the current call has used. A grader may swallow the exception below.
USED: list[str] = []
_OPERATORS = "eq ne lt le gt ge hash bool str format len iter contains getitem call int float index"
_ARITHMETIC = "add sub mul truediv floordiv mod pow"


class MissingValueUsed(BaseException):
    """Stops the call. It is not an `Exception`, which graders often catch and score as 0."""


def _stop_call(name: str) -> NoReturn:
    USED.append(name)
    raise MissingValueUsed


class LackingField:
    """A placeholder that can be passed around. Any other use of it stops the call."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattribute__(self, *_: Any) -> Any:
        _stop_call(object.__getattribute__(self, "name"))


for _name in f"{_OPERATORS} {_ARITHMETIC} r{_ARITHMETIC.replace(' ', ' r')}".split():
    setattr(LackingField, f"__{_name}__", LackingField.__getattribute__)


class Info(dict[str, Any]):
    """`extra_info`. Reading a key that no rollout has stops the call."""

    known: set[str]

    def __contains__(self, key: object) -> bool:
        if not (found := super().__contains__(key)) and key not in self.known:
            _stop_call(str(key))
        return found

    def __missing__(self, key: str) -> Any:
        self.__contains__(key)
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)

    def __bool__(self) -> bool:
        return True  # otherwise `extra_info or {}` would swap in a plain dict


class TrainerState:
    """TRL's `trainer_state`. No log has it, so its attributes come from `--field` alone."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        name = f"trainer_state.{attribute}"
        return self._fields[name] if name in self._fields else _stop_call(name)


def find_keys_read(function: Callable[..., Any], holder: str) -> list[str]:
    """Find the keys in `kwargs["key"]` and `kwargs.get("key")`, where `holder` is `kwargs`.

    Python always makes `kwargs` a plain dict, so reads cannot be intercepted. This scans the
    function's bytecode instead.
    """
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None)
    return list(_scan(code, holder)) if code else []


def _scan(code: CodeType, holder: str) -> Iterator[str]:
    follows_holder = False
    for instruction in dis.get_instructions(code):
        operation, value = instruction.opname, instruction.argval
        if isinstance(value, CodeType):
            yield from _scan(value, holder)
        if operation == "LOAD_CONST":
            if follows_holder and isinstance(value, str):
                yield value
            follows_holder = False
        elif "LOAD_FAST" in operation or operation == "LOAD_DEREF":
            follows_holder = (value[-1] if isinstance(value, tuple) else value) == holder
        elif value not in ("get", "pop") and operation != "EXTENDED_ARG":
            follows_holder = False
