"""Declares what a check is: a query that returns evidence, and a function that words it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from rlgroup_frames._checks.course import Course
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._settings import Severity
from rlgroup_frames._words import pluralize


class Skipped(Exception):
    """The log lacks what a check needs. `lack` completes "The log has ...".

    Skipped checks with the same `lack` are listed together, so they must share their `remedy`.
    """

    def __init__(self, lack: str, remedy: str) -> None:
        super().__init__(f"The log has {lack}. {remedy}")
        self.lack = lack


@dataclass
class Evidence:
    """What a query found among the `total` cases that it examined. No rows means it passed."""

    total: int | None
    rows: pl.DataFrame | pl.LazyFrame | None = None
    # A remark to show if the check passed.
    note: str = ""


@dataclass
class Wording:
    """What a finding says. Unset fields default to the check's, and `count` to the row count."""

    message: str
    severity: Severity | None = None
    action: str | None = None
    count: int | None = None
    # Overrides the onset that is estimated from the evidence.
    onset_step: int | None = None


Query = Callable[[Any, float], Evidence]
History = Callable[[Tables, pl.DataFrame], Course | None]
Words = Callable[[Tables, pl.DataFrame, float], Wording]


@dataclass
class Check:
    name: str
    severity: Severity
    unit: str
    query: Query
    words: Words
    # The tables that it reads, each with the columns in which the log must have a value.
    needs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Whether the query sees one partition at a time, on the worker that derives it.
    per_partition: bool = False
    # Evidence per partition is cached, so raise this whenever the query's result changes.
    version: int = 1
    # The default threshold, and a phrase that says what it means.
    threshold: tuple[float, str] | None = None
    history: History | None = None
    # Whether `_leads` fills in its finding from the general questions.
    is_general: bool = False
    # The four paragraphs of its manual.
    finds: str = ""
    why: str = ""
    harmless: str = ""
    action: str = ""

    def course(self, history: History) -> History:
        """Register a function that computes the time course, in place of counting the evidence."""
        self.history = history
        return history

    def wording(self, words: Words) -> Words:
        """Register the function that words this check's evidence."""
        self.words = words
        return words


CHECKS: dict[str, Check] = {}


def check(
    severity: Severity,
    unit: str,
    *,
    needs: Mapping[str, Sequence[str]],
    per_partition: bool = False,
    version: int = 1,
    threshold: tuple[float, str] | None = None,
    message: str = "",
) -> Callable[[Query], Check]:
    """Register a query as a check, under its function's name.

    The query's docstring is the check's manual, for `rlgroup explain` and `docs/checks.md`. Its
    four paragraphs say, in whole sentences, what it finds, why training suffers, when it is
    harmless and what to do. The last is also the finding's default advice.

    The check is skipped if the log lacks a column in `needs`. `a|b` asks for either column, and
    each such column needs an entry in `needs.py`.

    Give a `message`, in which `{count}` stands for "3 groups" or the like, or else decorate a
    function with the check's `wording`. A message's first sentence must name the fault and say how
    large it is.
    """

    def register(query: Query) -> Check:
        name = query.__name__.replace("_", "-")

        def word(t: Tables, found: pl.DataFrame, _: float) -> Wording:
            return Wording(message.format(count=pluralize(len(found), unit.removesuffix("s"))))

        paragraphs = (inspect.getdoc(query) or "\n\n" * 3).split("\n\n")
        made = Check(name, severity, unit, query, word, needs, per_partition)
        made.threshold, made.version = threshold, version
        made.finds, made.why, made.harmless, made.action = (" ".join(p.split()) for p in paragraphs)
        CHECKS[name] = made
        return made

    return register
