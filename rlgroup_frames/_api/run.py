"""`read`, and the `Run` that a user explores."""

import math
import os
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import polars as pl
from rich.console import Console

from rlgroup_frames._api.choosing import announce_file, choose_code, choose_settings
from rlgroup_frames._api.opening import Opened, Source, open_source
from rlgroup_frames._api.own_code import Behavior
from rlgroup_frames._api.planning import Planning
from rlgroup_frames._api.preparing import list_builtin_checks, prepare_run
from rlgroup_frames._api.repro import write_repro
from rlgroup_frames._api.tables import TableProperties
from rlgroup_frames._api.viewing import Viewing
from rlgroup_frames._api.views import Group
from rlgroup_frames._checks import CHECKS
from rlgroup_frames._duckdb import collect_user_tables, query
from rlgroup_frames._engine.affinity import choose_engine
from rlgroup_frames._engine.registry import RECIPES
from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._io.urls import to_local_path
from rlgroup_frames._leads.verdict import judge, tabulate_leads
from rlgroup_frames._queries import groups, pairs
from rlgroup_frames._queries.around import compare_around
from rlgroup_frames._report import charts, html, terminal
from rlgroup_frames._report.result import build_result
from rlgroup_frames._workers import Workers

if TYPE_CHECKING:
    import altair as alt

# Computed in the first pass over a run. Other tables are computed on first use.
_FIRST_TABLES = ["rollouts", "advantages", "steps", "prompts", "coverage"]
_NOT_SETTINGS = ("source", "config", "workers")
_SHORT_TEXT = 1200
_STEPS_SHOWN = 8


class Run(TableProperties, Planning, Viewing, terminal.Shown):
    """The tables of one or more runs, and methods to explore them. `read` returns one.

    Each table is a property that gives a Polars LazyFrame.

    >>> import rlgroup_frames as rf
    >>> run = rf.read(pl.DataFrame({"prompt": "a", "step": [1, 1, 2, 2], "reward": [0, 1, 1, 1]}))
    >>> run.steps.select("step", "reward_mean").collect().rows()
    [(1, 0.5), (2, 1.0)]
    """

    def __init__(self, opened: Opened) -> None:
        self._opened, self._tables = opened, opened.catalog

    @property
    def leads(self) -> pl.LazyFrame:
        """One row per lead (a problem, with advice), sorted by run and rank.

        These come from the last audit. If there was none, the built-in checks run now.
        """
        catalog, results = self._tables, self._opened.results
        if "leads" not in results:
            checks = list_builtin_checks(catalog.settings)
            with choose_engine(catalog.manifest):
                results["leads"] = tabulate_leads(judge(catalog, checks).leads)
        leads = results["leads"]
        return leads.lazy() if isinstance(leads, pl.DataFrame) else catalog.lease.scan(leads)

    def sql(self, text: str, **frames: Any) -> pl.DataFrame:
        """Run DuckDB SQL over the tables, the macros, and the last audit's findings and evidence.

        Args:
            text: The query.
            **frames: Your own Polars, pandas or Arrow tables, under the names that the query uses.

        Returns:
            The query's result.

        Raises:
            RlgroupError: If the query is wrong, or one of `frames` is not a table or has the name
                of a built-in table.

        >>> import rlgroup_frames as rf
        >>> run = rf.read(pl.DataFrame({"task_id": list("aabb"), "reward": [0, 1, 1, 1]}))
        >>> hard = pl.DataFrame({"task_id": ["a"]})
        >>> run.sql("select avg(reward) from rollouts join hard using (task_id)", hard=hard).item()
        0.5
        """
        tables = collect_user_tables(frames)
        if re.search(r"\bleads\b", text.lower()):
            tables["leads"] = self.leads.collect()
        return query(text, self._tables, {**self._opened.results, **tables})

    def show(
        self,
        group_id: str | None = None,
        *,
        step: int | None = None,
        run_id: str | None = None,
        split: str | None = None,
        data_source: str | None = None,
        full: bool = False,
        behavior: str | None = None,
    ) -> Group:
        """Show one group, with its responses side by side.

        Args:
            group_id: A group's id or its first characters, a rollout's id, a task's id, or words
                from the prompt. If a task or words match several groups, the first is shown. The
                default is the first group whose rewards differ.
            step: Look only in this step.
            run_id: Look only in this run.
            split: Look only in this split.
            data_source: Look only in this data source.
            full: Do not shorten long text.
            behavior: Instead, show two siblings, one with this behavior and one without. Give its
                name, part of its name, or its rank.

        Returns:
            A `Group`, to print or to display in a notebook.

        Raises:
            RlgroupError: If no group or behavior matches.

        >>> import rlgroup_frames as rf
        >>> rollouts = pl.DataFrame({"group_id": "g", "response": ["No", "Yes"], "reward": [0, 1]})
        >>> "Yes" in repr(rf.read(rollouts).show("g"))
        True
        """
        most_chars = sys.maxsize if full else _SHORT_TEXT
        if behavior is not None:
            row = pairs.find_behavior(self._tables, str(behavior), run_id)
            (pair,) = pairs.load_pairs(self._tables, [row])
            if pair is None:
                raise RlgroupError(f"No response has {row['name']!r}, so there is none to show.")
            return Group(groups.add_marks(self._tables, pair), most_chars)
        name = None if group_id is None else str(group_id)
        facts = groups.find(
            self._tables, name, run_id=run_id, split=split, step=step, data_source=data_source
        )
        (group,) = groups.load(self._tables, [facts])
        return Group(groups.add_marks(self._tables, group), most_chars)

    def chart(
        self, name: str = "reward", *, by_source: bool = False
    ) -> "alt.Chart | alt.LayerChart":
        """Draw one of the report's charts with Altair.

        Args:
            name: `reward`, `behaviors` or `lengths`, for lines over the steps with abrupt changes
                marked. Or `signal`, `pass_rates`, `prompts`, `advantages` or `reward_factors`.
            by_source: Draw separate lines for each data source, up to six lines.

        Returns:
            An Altair chart, to display in a notebook or to `save`. Saving as PNG or SVG needs
            the `notebook` extra.

        Raises:
            RlgroupError: If there is no such chart, it cannot be split by data source,
                or the log lacks its data.

        >>> import rlgroup_frames as rf
        >>> rf.read("logs").chart("signal").save("signal.html")  # doctest: +SKIP
        """
        import altair as alt

        spec = charts.build_chart(self._tables, name, by_source)
        return (alt.LayerChart if "layer" in spec else alt.Chart).from_dict(spec)

    def around(self, step: int, *, width: int = 10) -> pl.DataFrame:
        """Compare the steps just before `step` with the steps from `step` on.

        Unlike `compare`, this does not need the two sides to share prompts.

        Args:
            step: The first step of the later side.
            width: The most steps on each side.

        Returns:
            The columns of `changes`, for every metric, whether or not it shifted. `cause` is null
            if none shifted.

        Raises:
            RlgroupError: If no run has steps on both sides.

        >>> import rlgroup_frames as rf
        >>> rollouts = pl.DataFrame({"step": [1, 1, 2, 2], "group_id": "g", "reward": [0, 1, 1, 1]})
        >>> rf.read(rollouts).around(2).filter(metric="reward").select("before", "after").row(0)
        (0.5, 1.0)
        """
        return compare_around(self._tables, step, width)

    def repro(self, check: str, out: str | os.PathLike[str] | None = None) -> str:
        """Write the smallest log that triggers a check, without your text or ids, for a bug report.

        Args:
            check: The name of a built-in check that found something in this run.
            out: Where to write the log. The default is `repro-CHECK.jsonl`.

        Returns:
            A message that names the file, and the command that audits it.

        Raises:
            RlgroupError: If there is no such check, it found nothing, a redacted log cannot trigger
                it, or `out` is an existing file that rlgroup did not write.

        >>> import rlgroup_frames as rf
        >>> print(rf.read("logs").repro("non-finite-reward"))  # doctest: +SKIP
        """
        if check not in CHECKS:
            raise make_unknown_error("check", check, CHECKS)
        return write_repro(self._tables, CHECKS[check], None if out is None else to_local_path(out))

    def _draw(self, out: Console) -> None:
        terminal.print_overview(out, build_result(self._tables, self._opened.update))
        terminal.print_rescored(out, self._tables.frame("rescored_sources"))

    def _repr_html_(self) -> str:
        result, steps = build_result(self._tables, self._opened.update), self.steps.collect()
        names = ["run_id", "split", "step", "n_groups", "reward_mean", "right_share", "flat_share"]
        some = steps.gather_every(math.ceil(len(steps) / _STEPS_SHOWN)).select(
            names if len(result.runs) > 1 else names[1:]
        )
        return html.render(
            "notebook",
            view="run",
            result=result,
            steps=some,
            rescored=self._tables.frame("rescored_sources"),
        )


def read(
    source: Any,
    *,
    format: str | None = None,
    columns: Mapping[str, str] | None = None,
    no_text: bool | None = None,
    all_tokens: bool | None = None,
    compress: bool | None = None,
    group_by: str | None = None,
    reward_range: tuple[float, float] | None = None,
    reward_weights: Mapping[str, float] | None = None,
    estimator: str | None = None,
    metric: str | None = None,
    success_threshold: float | None = None,
    answer_form: str | None = None,
    length_cap: int | None = None,
    patterns: Mapping[str, str] | None = None,
    behaviors: Mapping[str, Behavior] | None = None,
    tool_error: str | None = None,
    config: str | os.PathLike[str] | bool | None = None,
    workers: int | None = None,
) -> Run:
    """Read rollout logs, a store or a table as a `Run`.

    Logs are parsed into a temporary store, which lasts as long as the `Run` or any of its
    LazyFrames. An existing store is never changed, and its last audit's settings are the defaults.

    Args:
        source: Files, folders or globs; a store; or a Polars, Arrow or pandas table.
        format: The log format, such as `"verl"`. By default it is detected.
        columns: Which logged field holds each column, as in `{"reward": "info.score"}`.
        no_text: Keep no prompt, response or reference text.
        all_tokens: Keep every rollout's tokens in `tokens`. By default, a large log is sampled.
        compress: Compress the temporary store, which is smaller but slower.
        group_by: What forms a group: `"prompt"`, `"task"`, a field's name, `"position:8"` (each 8
            consecutive rows of a step) or `"cycle:8"` (every 8th row of a step).
        reward_range: The lowest and highest possible reward. By default it is inferred.
        reward_weights: Build the reward from components, as in `{"accuracy": 1, "format": 0.5}`.
        estimator: The preset with which to compute advantages, such as `"verl/grpo"`.
        metric: The reward component that says whether the task was solved, or `"reward"`.
        success_threshold: The value of `metric` that counts as solved. The default is 1.
        answer_form: Where a response gives its answer: one of the forms of `answers`, such as
            `"boxed"`, or `"logged"` for the answer that the grader extracted. The default is the
            form that best explains each data source's rewards.
        length_cap: The response length limit, for a log without finish reasons. It is in tokens if
            those are logged, and otherwise in characters. 0 means no limit. By default it is
            inferred from many responses having the same, longest length.
        patterns: Regular expressions to track as behaviors, by name.
        behaviors: Your own behaviors, by name. Each is a regular expression, `"field:NAME"`, a
            Polars expression over `policy_texts`, a function of a `Rollout`, or
            `"FILE.py:FUNCTION"`.
        tool_error: A regular expression that matches the tool results that are errors.
        config: A settings file, or True for the nearest one. Arguments override it. It is ignored
            when `source` is a store.
        workers: The most processes to use. The default is one per core.

    Returns:
        A `Run`, whose tables are Polars LazyFrames.

    Raises:
        RlgroupError: If nothing can be read, or an argument is wrong.

    >>> import rlgroup_frames as rf
    >>> run = rf.read(pl.DataFrame({"prompt": ["a", "a", "b"], "score": [1.0, 0.0, 1.0]}))
    >>> run.groups.collect()["n_rollouts"].sort().to_list()
    [1, 2]
    """
    changes = {name: value for name, value in locals().items() if name not in _NOT_SETTINGS}
    given = Source.of(source)
    file = None if given.store else config
    settings, origin = choose_settings(given, file, changes, runs_checks=False)
    announce_file(origin)
    code = choose_code(settings, file, changes)
    run = open_source(given, settings, Workers(workers))
    with choose_engine(run.catalog.manifest):
        return Run(prepare_run(run, code, [RECIPES[name] for name in _FIRST_TABLES]))


def open_run(source: Any) -> Run:
    """Read a source, unless it is a `Run` already."""
    return source if isinstance(source, Run) else read(source)
