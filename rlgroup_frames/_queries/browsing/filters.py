"""The filter in a page's address, and its translation to SQL."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import polars as pl

from rlgroup_frames._checks.findings import name_evidence_view
from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._formats.values import as_json
from rlgroup_frames._queries.browsing.evidence import find_keys
from rlgroup_frames._queries.browsing.snapshot import Snapshot, quote_name
from rlgroup_frames._secrets import MASK
from rlgroup_frames._transforms.frames import IDENTITY
from rlgroup_frames.schema import TABLES

ROLES = {
    "prompt": "the prompt",
    "policy": "the policy's turns",
    "tool": "tool results",
    "user": "the user's turns",
    "fields": "logged fields",
}
ANSWERS = {"right": "is true", "wrong": "is false", "unknown": "is null"}
CALLS = {"any": "at least one", "errors": "at least one failed"}
_CHOICES: dict[str, Mapping[str, str]] = {"role": ROLES, "answer": ANSWERS, "calls": CALLS}
_NUMBERS = {"first": int, "last": int, "low": float, "high": float}
_EQUALS = {"run": "run_id", "split": "split", "source": "data_source"}
_EQUALS |= {"task": "task_id", "prompt": "prompt_key"}
_BOUNDS = {"first": "step >=", "last": "step <=", "low": "reward >=", "high": "reward <="}
_MOST_CHARS = 1000
_COMPARISON = re.compile(r"([^<>=!]+)(<=|>=|!=|=|<|>)(.*)", re.DOTALL)
_WHOLE = "[+-]?[0-9]+"
# Whole numbers from these sizes on do not fit a double, or any DuckDB integer.
_BEYOND_DOUBLE, _BEYOND_HUGEINT = 2**53, 2**127
_SPANS = """'[{"role": "varchar", "column": "varchar", "start": "bigint", "length": "bigint"}]'"""
# For each role, the condition that a message `s` must meet.
_IS_ROLE = {
    None: "true",
    "prompt": "s.column = 'prompt'",
    "policy": "s.column != 'prompt' and coalesce(s.role, 'assistant') = 'assistant'",
    "tool": "s.role in ('tool', 'environment')",
    "user": "s.role = 'user'",
}
_MESSAGE_COLUMN = (
    "case s.column when 'prompt' then r.prompt when 'response' then r.response "
    "else r.earlier_turns end"
)
_TEXTS = ["r.prompt", "r.earlier_turns", "r.response"]
# Where a role's text is in a rollout that was not logged as messages.
_PLAIN = {None: _TEXTS, "prompt": ["r.prompt"], "policy": ["r.response"], "user": ["r.prompt"]}
_IS_SUSPECT = "(r._place in (from _suspects))"


@dataclass(frozen=True)
class Filter:
    """Which rollouts to list. Each field is a parameter of the page's address."""

    q: str | None = None
    role: str | None = None
    run: str | None = None
    split: str | None = None
    source: str | None = None
    first: int | None = None
    last: int | None = None
    low: float | None = None
    high: float | None = None
    answer: str | None = None
    behavior: str | None = None
    tool: str | None = None
    calls: str | None = None
    # A comparison, such as `worker = 3`.
    field: str | None = None
    # The name of a field that must have a value.
    has: str | None = None
    task: str | None = None
    prompt: str | None = None
    # The check whose evidence to list. If it has several leads, `measure` picks one.
    lead: str | None = None
    measure: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> "Filter":
        if unknown_names := sorted(given.keys() - (names := [field.name for field in fields(cls)])):
            raise make_unknown_error("filter", unknown_names[0], names)
        return cls(**{name: _parse(name, text) for name, text in given.items() if text.strip()})

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def keep_scope(self) -> "Filter":
        """The filter with only its run, split, source and steps: the denominator of shares."""
        scope = {name: getattr(self, name) for name in ("run", "split", "source", "first", "last")}
        return replace(Filter(), **scope)


def _parse(name: str, text: str) -> Any:
    if len(text) > _MOST_CHARS:
        raise RlgroupError(f"`{name}` takes at most {_MOST_CHARS:,} characters.")
    if name in _CHOICES and text not in _CHOICES[name]:
        raise RlgroupError(f"`{name}` is one of {', '.join(_CHOICES[name])}, not {text!r}.")
    if name not in _NUMBERS:
        return text
    if (number := _read_number(text, _NUMBERS[name])) is None:
        kind = "a step, such as 70" if _NUMBERS[name] is int else "a reward, such as 0.5"
        raise RlgroupError(f"`{name}` takes {kind}, not {text!r}.")
    return number


def split_comparison(comparison: str) -> list[str]:
    """The name, operator and value of a comparison such as `worker = 3`."""
    if not (parts := _COMPARISON.fullmatch(comparison)):
        raise RlgroupError(
            "A field filter is a name, a comparison and a value, such as `worker = 3` or "
            f"`style > 0.5`, not {comparison!r}."
        )
    return [part.strip() for part in parts.groups()]


def list_spellings(words: str, role: str | None) -> list[str]:
    """The ways that words may be stored. Logged fields are JSON, which may contain JSON."""
    once = as_json(words)[1:-1]
    return list(dict.fromkeys([words, once, as_json(once)[1:-1]])) if role == "fields" else [words]


def _read_number(text: str, kind: type) -> Any:
    try:
        number = kind(text)
    except ValueError:
        return None
    return number if abs(number) < (2**63 if kind is int else math.inf) else None


class Where:
    """A filter as an SQL condition on `rollouts r`. `text` names its parameters, from `values`.

    With `is_portable` it uses only the store's tables, so `rlgroup sql` can run it. Otherwise it
    also uses the snapshot's helper tables, which is faster.
    """

    def __init__(self, snapshot: Snapshot, wanted: Filter, *, is_portable: bool = False) -> None:
        self._snapshot, self.values = snapshot, dict[str, Any]()
        self._is_portable, given = is_portable, wanted.to_dict()
        parts = [self._match_name(f"r.{_EQUALS[n]}", given[n]) for n in _EQUALS if n in given]
        parts += [f"r.{_BOUNDS[n]} {self._bind(given[n])}" for n in _BOUNDS if n in given]
        if wanted.low is not None:
            parts.append("not isnan(r.reward)")  # DuckDB sorts NaN above every number
        if wanted.answer:
            test = f"matches_reference {ANSWERS[wanted.answer]}"
            parts.append(_match_answer(wanted.answer) if is_portable else test)
        if wanted.behavior:
            parts.append(self._match_behavior(wanted.behavior))
        if wanted.tool or wanted.calls:
            tests = [self._match_name("o.tool", wanted.tool)] if wanted.tool else []
            tests += ["o.is_error"] * (wanted.calls == "errors")
            parts.append(_write_exists("tool_calls", IDENTITY, *tests))
        if wanted.field:
            parts.append(self._compare(wanted.field))
        if wanted.has:
            parts.append(f"{self._read_field(wanted.has)} is not null")
        if wanted.lead:
            parts.append(self._match_evidence(wanted))
        if wanted.q:
            if not snapshot.has_text:
                raise RlgroupError(
                    "This store holds no text to search, since it was audited with --no-text."
                )
            spellings = list_spellings(wanted.q, wanted.role)
            pattern = "|".join(f"(?:{_write_pattern(words)})" for words in spellings)
            may_span_mask = wanted.q.lower() in MASK or "[" in wanted.q or "]" in wanted.q
            parts.append(self._match_text(pattern, wanted.role, may_span_mask=may_span_mask))
        self.text = "\n  and ".join(parts) or "true"

    def _bind(self, value: Any) -> str:
        name = f"v{len(self.values)}"
        self.values[name] = value
        return f"${name}"

    def _match_name(self, column: str, name: str) -> str:
        """Names in an address are masked, so a name with a mask is compared after masking."""
        return f"{f'_masked({column})' if MASK in name else column} = {self._bind(name)}"

    def _mask(self, text: str) -> str:
        if not self._snapshot.may_hold_secrets:
            return text
        return (
            f"_masked({text})"
            if self._is_portable
            else f"if({_IS_SUSPECT}, _masked({text}), {text})"
        )

    def _match_text(self, pattern: str, role: str | None, *, may_span_mask: bool = False) -> str:
        """Search only the masked text. Otherwise match counts could reveal a secret."""
        bound = self._bind(pattern)

        def match(*texts: str) -> str:
            return " or ".join(f"regexp_matches({text}, {bound})" for text in texts) or "false"

        # The stored text is unmasked, so it cannot rule out a match that overlaps a mask.
        or_masked = ""
        if may_span_mask and self._snapshot.may_hold_secrets:
            or_masked = " or true" if self._is_portable else f" or {_IS_SUSPECT}"
        if role == "fields":
            return f"if({match('r.extra')}{or_masked}, {match(self._mask('r.extra'))}, false)"
        plain = _PLAIN.get(role, [])
        messages = (
            f"array_to_string([substring({_MESSAGE_COLUMN}, s.start + 1, s.length)\n"
            f"      for s in from_json(r.message_spans, {_SPANS})\n"
            f"      if {_IS_ROLE[role]}], chr(10))"
        )
        joined = f"concat_ws(chr(10), {', '.join(plain or ['null'])})"
        exact = match(self._mask(f"if(r.message_spans is null, {joined},\n    {messages})"))
        if not self._is_portable:
            exact = f"if(r.message_spans is null and not {_IS_SUSPECT}, true, {exact})"
        # Run the cheap test first, so that most rows skip the exact one.
        rough = f"if(r.message_spans is null, {match(*plain)}, {match(*_TEXTS)})"
        return (
            f"if({match(*_TEXTS) if role is None else rough}{or_masked},\n    {exact},\n    false)"
        )

    def _match_behavior(self, name: str) -> str:
        marks, phrases = self._snapshot.marks, self._snapshot.phrases
        if name in marks:
            return _write_exists("marks", IDENTITY, self._match_name("o.name", name), "o.value > 0")
        if name in phrases:
            return self._match_text(phrases[name], "policy")
        raise make_unknown_error("behavior", name, [*marks, *phrases])

    def _read_field(self, name: str) -> str:
        """A column, a reward component or another logged field, as text."""
        if name in TABLES["rollouts"].columns:
            is_text = TABLES["rollouts"].schema[name] == pl.String
            return f"_masked(r.{name})" if is_text else f"r.{name}::varchar"
        # A dot either selects a field of an object, or is part of the name itself.
        steps = name.replace("~", "~0").replace("/", "~1")
        paths = [self._bind(f"/{p}") for p in dict.fromkeys([steps, steps.replace(".", "/")])]
        holders = ["r.components", f"try_cast({self._mask('r.extra')} as json)"]
        found = [f"json_extract_string({holder}, {p})" for holder in holders for p in paths]
        if name == "advantage":
            table, keys = (
                ("advantages", IDENTITY) if self._is_portable else ("_figures", ["_place"])
            )
            same = " and ".join(f"o.{key} = r.{key}" for key in keys)
            found.append(f"(select any_value(o.advantage) from {table} o where {same})::varchar")
        return f"coalesce({', '.join(found)})"

    def _compare(self, comparison: str) -> str:
        name, operator, value = split_comparison(comparison)
        logged, number = self._read_field(name), _read_number(value, float)
        whole = abs(int(value)) if re.fullmatch(_WHOLE, value) else 0
        if number is None or whole >= _BEYOND_HUGEINT:
            if operator not in ("=", "!="):
                limit = " of at most 38 digits" if whole else ""
                raise RlgroupError(
                    f"`{operator}` compares with a number{limit}, not with {value!r}."
                )
            return f"{logged} {operator} {self._bind(value)}"
        as_double = f"nullif(try_cast({logged} as double), 'nan'::double)"
        test = f"{as_double} {operator} {self._bind(number)}"
        if whole < _BEYOND_DOUBLE:
            return test
        as_whole = f"try_cast(regexp_extract({logged}, '^{_WHOLE}$') as hugeint)"
        return f"coalesce({as_whole} {operator} {self._bind(value)}::hugeint,\n    {test})"

    def _match_evidence(self, wanted: Filter) -> str:
        assert wanted.lead
        view = name_evidence_view(wanted.lead)
        keys = find_keys(self._snapshot, view, wanted.run, wanted.measure)
        if not keys:
            raise RlgroupError(f"The latest audit has no such lead from the check {wanted.lead!r}.")
        tests = []
        if wanted.measure and "measure" in keys:
            tests.append(self._match_name("o.measure", wanted.measure))
        return _write_exists(quote_name(view), [key for key in keys if key != "measure"], *tests)


def write_sql(snapshot: Snapshot, wanted: Filter) -> str:
    """A query for `rlgroup sql` that gives the same rollouts."""
    where = Where(snapshot, wanted, is_portable=True)
    text = re.sub(r"\$(v\d+)", lambda name: _write_literal(where.values[name[1]]), where.text)
    return f"select * from rollouts r\nwhere {text}"


def _write_exists(table: str, keys: list[str], *tests: str) -> str:
    same = " and ".join([*(f"o.{key} = r.{key}" for key in keys), *tests])
    return f"exists (from {table} o where {same})"


def _match_answer(answer: str) -> str:
    if answer == "unknown":
        return "not " + _write_exists("answers", IDENTITY, "o.matches_reference is not null")
    return _write_exists("answers", IDENTITY, f"o.matches_reference {ANSWERS[answer]}")


def _write_pattern(words: str) -> str:
    """A case-insensitive regular expression for literal words. RE2 rejects `re.escape`'s output.

    A leading s or k becomes a character class. Otherwise RE2 also looks for their rare Unicode
    variants, and cannot skip ahead quickly.

    >>> print(_write_pattern("1+1"), _write_pattern("so"))
    (?i)1\\+1 [sS](?i)o
    """
    text = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", words)
    first = text[0]
    return f"[{first.lower()}{first.upper()}](?i){text[1:]}" if first in "sSkK" else f"(?i){text}"


def _write_literal(value: str | float) -> str:
    """A value as an SQL literal that is safe to print.

    >>> print(_write_literal("it's\\x1b"))
    ('it''s' || chr(27) || '')
    """
    if not isinstance(value, str):
        return repr(value) if isinstance(value, int) else f"'{value!r}'::double"
    text = "".join(
        char.replace("'", "''") if char.isprintable() else f"' || chr({ord(char)}) || '"
        for char in value
    )
    return f"'{text}'" if value.isprintable() else f"('{text}')"
