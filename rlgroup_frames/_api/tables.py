"""The properties of `Run` that give its tables. `schema/` declares their columns."""

import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._tables.texts import add_policy_text
from rlgroup_frames._tables.tools import add_results


class TableProperties:
    _tables: Catalog

    @property
    def components(self) -> pl.LazyFrame:
        """One row per reward component of a rollout."""
        return self._tables["components"]

    @property
    def tokens(self) -> pl.LazyFrame:
        """One row per generated token. A large log keeps only a sample and its worst mismatches."""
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
        """`rollouts` plus `policy_text`: what the policy wrote, without tool or user messages."""
        return add_policy_text(self.rollouts)

    @property
    def messages(self) -> pl.LazyFrame:
        """One row per message, where the log has messages."""
        return self._tables["messages"]

    @property
    def tool_calls(self) -> pl.LazyFrame:
        """One row per tool call, with its result."""
        return add_results(self._tables["tool_calls"], self._tables["rollouts"])

    @property
    def tools(self) -> pl.LazyFrame:
        """One row per tool: its calls, its errors, and whether using it is rewarded."""
        return self._tables["tools"]

    @property
    def requests(self) -> pl.LazyFrame:
        """One row per model call."""
        return self._tables["requests"]

    @property
    def triplets(self) -> pl.LazyFrame:
        """One row per model call that Agent Lightning keeps after removing duplicates."""
        return self._tables["triplets"]

    @property
    def rejects(self) -> pl.LazyFrame:
        """One row per unreadable line."""
        return self._tables["rejects"]

    @property
    def groups(self) -> pl.LazyFrame:
        """One row per group: the rollouts for one prompt in one step."""
        return self._tables["groups"]

    @property
    def advantages(self) -> pl.LazyFrame:
        """One row per rollout, with its logged and its computed advantage."""
        return self._tables["advantages"]

    @property
    def answers(self) -> pl.LazyFrame:
        """One row per rollout with text: its final answer, and whether it matches the reference."""
        return self._tables["answers"]

    @property
    def behaviors(self) -> pl.LazyFrame:
        """One row per phrase, built-in behavior or behavior of your own, most important first."""
        return self._tables["behaviors"]

    @property
    def marks(self) -> pl.LazyFrame:
        """One row per rollout and behavior (built-in or your own), with a quote as evidence."""
        return self._tables["marks"]

    @property
    def behavior_steps(self) -> pl.LazyFrame:
        """One row per behavior and step."""
        return self._tables["behavior_steps"]

    @property
    def reward_factors(self) -> pl.LazyFrame:
        """One row per factor, such as length or a behavior, and its effect on each reward."""
        return self._tables["reward_factors"]

    @property
    def series(self) -> pl.LazyFrame:
        """One row per step, data source and metric, such as reward, right answers or length."""
        return self._tables["series"]

    @property
    def metrics(self) -> pl.LazyFrame:
        """One row per scalar that the trainer logged, such as its entropy."""
        return self._tables["metrics"]

    @property
    def changes(self) -> pl.LazyFrame:
        """One row per abrupt shift in a metric, with its cause."""
        return self._tables["changes"]

    @property
    def rescored(self) -> pl.LazyFrame:
        """One row per rollout of a run from `rescore`, with its new and its old reward."""
        return self._tables["rescored"]

    @property
    def steps(self) -> pl.LazyFrame:
        """One row per run, split and step."""
        return self._tables["steps"]

    @property
    def prompts(self) -> pl.LazyFrame:
        """One row per prompt, across steps and runs."""
        return self._tables["prompts"]
