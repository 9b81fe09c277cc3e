"""What a check is: a query that returns evidence, and apart from it the words for that evidence."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from rlgroup_frames._checks.course import Course
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._settings import Severity
from rlgroup_frames._words import counted


class Skipped(Exception):
    """The log cannot show this. `lack` completes "the log has ...", and `remedy` is a sentence."""

    def __init__(self, lack: str, remedy: str) -> None:
        super().__init__(f"The log has {lack}. {remedy}")
        self.lack = lack


@dataclass
class Evidence:
    """What a query found among the `total` cases that it examined. No rows means it passed."""

    total: int | None
    rows: pl.DataFrame | pl.LazyFrame | None = None
    # Something to know about a check that passed.
    note: str = ""


@dataclass
class Wording:
    """What a finding says. Unset fields take the check's own values, and count its rows."""

    message: str
    severity: Severity | None = None
    action: str | None = None
    count: int | None = None
    # Where the fault begins, if that is known better than by counting its evidence.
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
    # The tables that it reads, with the columns in which the log must have a value.
    needs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Whether the query sees one partition at a time, on the worker that derives it.
    per_partition: bool = False
    # Such evidence is cached, so raise this whenever the query's result changes.
    version: int = 1
    # Its value, and what it limits.
    threshold: tuple[float, str] | None = None
    history: History | None = None
    # Whether the general questions fill in its finding. Its query is then never run.
    is_general: bool = False
    finds: str = ""
    why: str = ""
    harmless: str = ""
    action: str = ""

    def course(self, history: History) -> History:
        """Decorates a function for its time course, where counting its evidence would not do."""
        self.history = history
        return history

    def wording(self, words: Words) -> Words:
        """Decorates the function that words this check's evidence."""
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

    The docstring's four paragraphs say what it finds, why training suffers, when it is harmless
    and what to do. `rlgroup explain` and `docs/checks.md` show them. A need that the log lacks is
    the reason for skipping; `a|b` asks for either column. Give a `message`, in which `{count}`
    stands for "3 groups" or the like, or decorate a function with the check's `wording`. Its first
    sentence must stand alone: it names the fault and its figure.
    """

    def register(query: Query) -> Check:
        name = query.__name__.replace("_", "-")

        def word(t: Tables, found: pl.DataFrame, _: float) -> Wording:
            return Wording(message.format(count=counted(len(found), unit.removesuffix("s"))))

        paragraphs = (inspect.getdoc(query) or "\n\n" * 3).split("\n\n")
        made = Check(name, severity, unit, query, word, needs, per_partition)
        made.threshold, made.version = threshold, version
        made.finds, made.why, made.harmless, made.action = (" ".join(p.split()) for p in paragraphs)
        CHECKS[name] = made
        return made

    return register
