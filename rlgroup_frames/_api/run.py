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
from rlgroup_frames._api.opening import Opened, Source, opened
from rlgroup_frames._api.own_code import Behavior
from rlgroup_frames._api.planning import Planning
from rlgroup_frames._api.preparing import prepare_run
from rlgroup_frames._api.repro import write_repro
from rlgroup_frames._api.viewing import Viewing
from rlgroup_frames._api.views import Group
from rlgroup_frames._checks import CHECKS
from rlgroup_frames._duckdb import own_tables, query
from rlgroup_frames._engine.affinity import engine_for
from rlgroup_frames._engine.registry import RECIPES
from rlgroup_frames._errors import RlgroupError, unknown
from rlgroup_frames._io.urls import local
from rlgroup_frames._leads.verdict import judge, tabulate_leads
from rlgroup_frames._queries import groups, pairs
from rlgroup_frames._queries.around import around
from rlgroup_frames._report import charts, html, terminal
from rlgroup_frames._report.result import summarised
from rlgroup_frames._tables.texts import with_policy_text
from rlgroup_frames._tables.tools import with_results
from rlgroup_frames._workers import Workers

if TYPE_CHECKING:
    import altair as alt

# Made in the first pass over a run. Any other table is made when it is first asked for.
_FIRST_TABLES = ["rollouts", "advantages", "steps", "prompts", "coverage"]
_SHORT_TEXT = 1200
_STEPS_SHOWN = 8


class Run(Planning, Viewing, terminal.Shown):
    """The tables of one or more runs, as LazyFrames. `read` makes one."""

    def __init__(self, opened: Opened) -> None:
        self._opened, self._tables = opened, opened.catalog

    @property
    def leads(self) -> pl.LazyFrame:
        """One row per thing to read about a run, by run and rank.

        They are those of the last audit. Without one, the built-in checks run now.
        """
        catalog, results = self._tables, self._opened.results
        if "leads" not in results:
            settings = catalog.settings
            names = [name for name in settings.select or CHECKS if name not in settings.ignore]
            checks = [CHECKS[name] for name in dict.fromkeys(names) if name in CHECKS]
            with engine_for(catalog.manifest):
                results["leads"] = tabulate_leads(judge(catalog, checks).leads)
        leads = results["leads"]
        return leads.lazy() if isinstance(leads, pl.DataFrame) else catalog.lease.scan(leads)

    @property
    def components(self) -> pl.LazyFrame:
        """One row per reward component of a rollout."""
        return self._tables["components"]

    @property
    def tokens(self) -> pl.LazyFrame:
        """One row per generated token. A large log keeps a sample, and its worst rollouts."""
        return self._tables["tokens"]

    @property
    def mismatch(self) -> pl.LazyFrame:
        """One row per step: how far the sampler's and the trainer's log-probabilities disagree."""
        return self._tables["mismatch"]

    @property
    def rollouts(self) -> pl.LazyFrame:
        """One row per sampled episode."""
        return self._tables["rollouts"]

    @property
    def policy_texts(self) -> pl.LazyFrame:
        """`rollouts` with `policy_text`: the policy's own turns, without anyone's replies."""
        return with_policy_text(self.rollouts)

    @property
    def messages(self) -> pl.LazyFrame:
        """One row per message, where the log has messages."""
        return self._tables["messages"]

    @property
    def tool_calls(self) -> pl.LazyFrame:
        """One row per tool call, with its result."""
        return with_results(self._tables["tool_calls"], self._tables["rollouts"])

    @property
    def tools(self) -> pl.LazyFrame:
        """One row per tool: its calls, its errors, and the push on using it."""
        return self._tables["tools"]

    @property
    def requests(self) -> pl.LazyFrame:
        """One row per model call."""
        return self._tables["requests"]

    @property
    def triplets(self) -> pl.LazyFrame:
        """One row per call that survives dedup."""
        return self._tables["triplets"]

    @property
    def rejects(self) -> pl.LazyFrame:
        """One row per unreadable line."""
        return self._tables["rejects"]

    @property
    def groups(self) -> pl.LazyFrame:
        """One row per group."""
        return self._tables["groups"]

    @property
    def advantages(self) -> pl.LazyFrame:
        """One row per rollout, with its logged and its computed advantage."""
        return self._tables["advantages"]

    @property
    def answers(self) -> pl.LazyFrame:
        """One row per rollout with text: its final answer, and whether that is the reference."""
        return self._tables["answers"]

    @property
    def behaviors(self) -> pl.LazyFrame:
        """One row per phrase, trait or behavior of your own, most important first."""
        return self._tables["behaviors"]

    @property
    def marks(self) -> pl.LazyFrame:
        """The named behaviors and your own in each rollout, with the text that shows them."""
        return self._tables["marks"]

    @property
    def behavior_steps(self) -> pl.LazyFrame:
        """One row per behavior and step."""
        return self._tables["behavior_steps"]

    @property
    def reward_factors(self) -> pl.LazyFrame:
        """One row per factor and score: what length, a format or a behavior is worth."""
        return self._tables["reward_factors"]

    @property
    def series(self) -> pl.LazyFrame:
        """One row per step, data source and figure: reward, right answers, length and more."""
        return self._tables["series"]

    @property
    def metrics(self) -> pl.LazyFrame:
        """One row per scalar that the trainer logged, such as its entropy."""
        return self._tables["metrics"]

    @property
    def changes(self) -> pl.LazyFrame:
        """One row per abrupt shift in a figure, with its cause."""
        return self._tables["changes"]

    @property
    def rescored(self) -> pl.LazyFrame:
        """One row per rollout of a run that `rescore` made, with its new and its old reward."""
        return self._tables["rescored"]

    @property
    def steps(self) -> pl.LazyFrame:
        """One row per run, split and step."""
        return self._tables["steps"]

    @property
    def prompts(self) -> pl.LazyFrame:
        """One row per prompt, across steps and runs."""
        return self._tables["prompts"]

    def sql(self, text: str, **frames: Any) -> pl.DataFrame:
        """Run DuckDB SQL over the tables and macros, and the last audit's findings and evidence.

        Args:
            text: The query.
            **frames: Your own Polars, pandas or Arrow tables, under the names that this query uses.

        Raises:
            RlgroupError: The query is wrong, or a frame is no table or takes the name of one of
                ours.

        >>> run = read(pl.DataFrame({"task_id": list("aabb"), "reward": [0, 1, 1, 1]}))
        >>> hard = pl.DataFrame({"task_id": ["a"]})
        >>> run.sql("select avg(reward) from rollouts join hard using (task_id)", hard=hard).item()
        0.5
        """
        tables = own_tables(frames)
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
        """View one group, with its responses side by side.

        Args:
            group_id: The group's id, the start of it, the id of its task or of one of its
                rollouts, or some words of its prompt. Of several groups with that task or those
                words, the first is shown. By default, the first group whose rewards differ.
            step: Look only in this step.
            run_id: Look only in this run.
            split: Look only in this split.
            data_source: Look only in this data source.
            full: Do not shorten long text.
            behavior: Show two siblings instead, with and without this behavior. Give its name,
                some words of its name, or its rank.

        Raises:
            RlgroupError: If no group or behavior fits.

        >>> rollouts = pl.DataFrame({"group_id": "g", "response": ["No", "Yes"], "reward": [0, 1]})
        >>> "Yes" in repr(read(rollouts).show("g"))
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
        """One of the report's charts, in Altair.

        Args:
            name: `reward`, `behaviors` or `lengths`, which are lines that mark the changes; or
                `signal`, `pass_rates`, `prompts`, `advantages` or `reward_factors`.
            by_source: Draw each data source's lines apart, up to six lines.

        Raises:
            RlgroupError: If there is no such chart, it cannot be split, or the log lacks its data.

        >>> read("logs").chart("signal").save("signal.html")  # doctest: +SKIP
        """
        import altair as alt

        spec = charts.chart(self._tables, name, by_source)
        return (alt.LayerChart if "layer" in spec else alt.Chart).from_dict(spec)

    def around(self, step: int, *, width: int = 10) -> pl.DataFrame:
        """Compare the steps before `step` with those from it on. They need share no prompt.

        Args:
            step: The first step of the later side.
            width: The most steps on each side.

        Returns:
            The columns of `changes`, for every figure, whether it shifted or not. `cause` is null
            if none did.

        Raises:
            RlgroupError: If no run has steps on both sides.

        >>> rollouts = pl.DataFrame({"step": [1, 1, 2, 2], "group_id": "g", "reward": [0, 1, 1, 1]})
        >>> read(rollouts).around(2).filter(metric="reward").select("before", "after").row(0)
        (0.5, 1.0)
        """
        return around(self._tables, step, width)

    def repro(self, check: str, out: str | os.PathLike[str] | None = None) -> str:
        """Write the smallest redacted log that triggers a check, and say what was written.

        Args:
            check: The name of a built-in check that found something in this run.
            out: Where to write the log. By default it is named after the check.

        Raises:
            RlgroupError: If there is no such check, it found nothing, a redacted log cannot show
                what it found, or `out` is a file that this did not write.

        >>> print(read("logs").repro("non-finite-reward"))  # doctest: +SKIP
        """
        if check not in CHECKS:
            raise unknown("check", check, CHECKS)
        return write_repro(self._tables, CHECKS[check], None if out is None else local(out))

    def _draw(self, out: Console) -> None:
        terminal.overview(out, summarised(self._tables, self._opened.update))
        terminal.rescored(out, self._tables.frame("rescored_sources"))

    def _repr_html_(self) -> str:
        result, steps = summarised(self._tables, self._opened.update), self.steps.collect()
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
    """Read rollout logs as tables.

    Logs are parsed into a temporary store, which lasts as long as the `Run` or any of its
    LazyFrames. A store is never changed, and starts from the settings of its last audit.

    Args:
        source: Files, folders or globs; a store; or a Polars, Arrow or pandas table.
        format: The log format, such as `"verl"`. By default it is detected.
        columns: The field that holds each of our columns, as in `{"reward": "info.score"}`.
        no_text: Keep no prompt, response or reference.
        all_tokens: Keep every rollout's tokens in `tokens`, however large the log.
        compress: Compress the temporary store, which then takes less space and more time.
        group_by: What forms a group: `"prompt"`, `"task"`, `"position:8"`, `"cycle:8"` or a field.
        reward_range: The lowest and highest possible reward. By default, those seen.
        reward_weights: Build the reward from components, as in `{"accuracy": 1, "format": 0.5}`.
        estimator: The preset for computed advantages, such as `"verl/grpo"`.
        metric: The reward component that says whether the task was solved, or `"reward"`.
        success_threshold: The value of `metric` that counts as solved. The default is 1.
        answer_form: Where answers stand: a form of `answers`, or `"logged"` for the scorer's own
            prediction. By default, the form that best explains each data source's rewards.
        length_cap: The length limit, for a log without finish reasons: in tokens if those are
            logged, and else in characters. 0 means none. By default a pile-up shows it.
        patterns: Regular expressions to follow as behaviors, by name.
        behaviors: Your own, by name. Each is a regular expression, `"field:NAME"`, a Polars
            expression over `policy_texts`, a function of a `Rollout`, or `"FILE.py:FUNCTION"`.
        tool_error: A regular expression that a tool's result has if it is an error.
        config: A settings file for logs, or True for the nearest one. Arguments override it.
        workers: The most processes to use. The default is one per core.

    Raises:
        RlgroupError: If nothing can be read, or an argument is wrong.

    >>> run = read(pl.DataFrame({"prompt": ["a", "a", "b"], "score": [1.0, 0.0, 1.0]}))
    >>> run.groups.collect()["n_rollouts"].sort().to_list()
    [1, 2]
    """
    changes = {name: value for name, value in locals().items() if value is not None}
    changes = {name: changes[name] for name in changes.keys() - {"source", "config", "workers"}}
    given = Source.of(source)
    file = None if given.store else config
    settings, origin = choose_settings(given, file, changes, runs_checks=False)
    announce_file(origin)
    code = choose_code(settings, file, changes)
    run = opened(given, settings, Workers(workers))
    with engine_for(run.catalog.manifest):
        return Run(prepare_run(run, code, [RECIPES[name] for name in _FIRST_TABLES]))
