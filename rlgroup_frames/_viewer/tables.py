"""Tools, behaviors and reward factors, as tables that sort by any column."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import polars as pl

from rlgroup_frames._errors import make_unknown_error
from rlgroup_frames._queries.browsing import tables
from rlgroup_frames._queries.groups import Row
from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._viewer import addresses
from rlgroup_frames._viewer.site import Site
from rlgroup_frames._words import format_cell, format_number, format_share

_MOST_ROWS = 1000
_EFFECT = "The reward with it, minus that of siblings without it"
_Z = "How certain it is that it is rewarded (+) or penalized (-). Beyond ±3 is rarely chance"


@dataclass
class Column:
    name: str
    heading: str
    note: str = ""
    # How a row's value is written, where it has one.
    spell: Callable[[Row], str] | None = None
    link: Callable[[Row], str | None] | None = None

    def write(self, row: Row) -> str:
        value = row[self.name]
        if value is not None and self.spell:
            return self.spell(row)
        if isinstance(value, float):
            return format_number(value)
        return f"{value:,}" if isinstance(value, int) else format_cell(value)


def show_tools(site: Site, parameters: dict[str, str]) -> tuple[str, dict[str, Any]]:
    def link_uses(row: Row) -> str:
        return addresses.rollouts(run=row["run_id"], tool=row["tool"])

    def link_errors(row: Row) -> str | None:
        failed = addresses.rollouts(run=row["run_id"], tool=row["tool"], calls="errors")
        return failed if row["n_errors"] else None

    columns = [
        Column("tool", "Tool", link=link_uses),
        Column("n_rollouts", "Rollouts", "The rollouts that call the tool", link=link_uses),
        Column("n_calls", "Calls"),
        Column("n_errors", "Errors", link=link_errors),
        Column(
            "error_rate",
            "Error rate",
            "The share of errors among the calls with a result",
            lambda row: format_share(row["error_rate"]),
        ),
        Column("effect", "Effect", _EFFECT, _format_signed("effect", 2)),
        Column("z", "z", _Z, _format_signed("z", 1)),
        Column(
            "error",
            "Most common error",
            "An example. Errors that differ only in their numbers count as one kind",
            lambda row: row["error"] + f" ({row['n_alike']:,} of its kind)" * (row["n_alike"] > 1),
        ),
    ]
    about = ("Tools", "Each tool that the policy called.", "No rollout has a tool call.")
    return _show_table(tables.list_tools(site.snapshot), columns, parameters, *about)


def show_behaviors(site: Site, parameters: dict[str, str]) -> tuple[str, dict[str, Any]]:
    def link_example(row: Row) -> str | None:
        group = {name: row[f"example_{name}"] for name in ("split", "step")}
        group |= {"run_id": row["run_id"], "group_id": row["example_group"]}
        return addresses.group(group, row["example_rollout"]) if row["example_group"] else None

    def spell_level(name: str) -> Callable[[Row], str]:
        return lambda row: (format_number if row["is_mean"] else format_share)(row[name])

    columns = [
        Column("name", "Behavior", link=lambda row: _link_behavior(site, row, row["name"])),
        Column("kind", "Kind", spell=_name_kind),
        Column(
            "share_start", "Start", "In the first twelfth of the steps", spell_level("share_start")
        ),
        Column("share_end", "End", "In the last twelfth of the steps", spell_level("share_end")),
        Column("onset_step", "From step", "The step at which it began to rise or fall"),
        Column("effect", "Effect", _EFFECT, _format_signed("effect", 2)),
        Column("z", "z", _Z, _format_signed("z", 1)),
        Column("example_group", "Example", spell=lambda _: "siblings", link=link_example),
    ]
    about = (
        "Behaviors",
        "What the responses do, and whether that is rewarded. In a phrase, N is any number.",
        "No behavior was measured. That needs the text of the responses.",
    )
    return _show_table(tables.list_behaviors(site.snapshot), columns, parameters, *about)


def show_factors(site: Site, parameters: dict[str, str]) -> tuple[str, dict[str, Any]]:
    def link_factor(row: Row) -> str:
        scope = {"run": row["run_id"], "source": row["data_source"]}
        by_kind: dict[str, dict[str, Any]] = {
            "length": {"sort": "longest"},
            "answer": {"answer": "right"},
            "component": {"field": f"{row['factor']} > 0"},
        }
        # Formats are not stored per rollout, so link to the highest advantages instead.
        wanted = by_kind.get(row["kind"], {"sort": "highest advantage"})
        return _link_behavior(site, row, row["factor"]) or addresses.rollouts(**scope, **wanted)

    columns = [
        Column("factor", "Factor", link=link_factor),
        Column("target", "On", "The total reward, or one component"),
        Column(
            "effect",
            "Effect",
            "How much the factor changes that score",
            _format_signed("effect", 3),
        ),
        Column("per", "Per"),
        Column("low", "95% interval", spell=lambda r: f"{r['low']:+.3f} to {r['high']:+.3f}"),
        Column("n_groups", "Groups", "The groups whose siblings differ in the factor"),
        Column("note", "Note"),
    ]
    about = (
        "Reward factors",
        "How each factor changes the reward among siblings, with the other factors held fixed.",
        "No factor was measured. That needs siblings whose rewards differ.",
    )
    return _show_table(tables.list_factors(site.snapshot), columns, parameters, *about)


def _show_table(
    rows: pl.DataFrame,
    columns: list[Column],
    parameters: dict[str, str],
    title: str,
    about: str,
    if_empty: str,
) -> tuple[str, dict[str, Any]]:
    """`sort` names a column. With a minus sign before it, the highest come first."""
    run, order = parameters.get("run"), parameters.get("sort", "")
    if run:
        names = [name for name in rows["run_id"].unique() if mask_secrets(name) == run]
        rows = rows.filter(pl.col("run_id").is_in(names))
    if "data_source" in rows and rows["data_source"].count():
        rows = rows.with_columns(source=pl.col("data_source").fill_null("all"))
        columns.insert(1, Column("source", "Source"))
    if rows["run_id"].n_unique() > 1:
        columns.insert(1, Column("run_id", "Run"))
    if name := order.removeprefix("-"):
        if name not in (known := [column.name for column in columns]):
            raise make_unknown_error("column", name, known)
        rows = rows.sort(name, descending=order != name, nulls_last=True, maintain_order=True)
    return "table", {
        "title": title,
        "about": about if len(rows) else if_empty,
        "run": run,
        "order": order,
        "columns": [column for column in columns if rows[column.name].count()],
        "numbers": [name for name, dtype in rows.schema.items() if dtype.is_numeric()],
        "rows": rows.head(_MOST_ROWS).to_dicts(),
        "n_rows": len(rows),
    }


def _link_behavior(site: Site, row: Row, name: str) -> str | None:
    if not site.can_filter(name):
        return None
    return addresses.rollouts(run=row["run_id"], source=row["data_source"], behavior=name)


def _name_kind(row: Row) -> str:
    kind = "built-in" if row["kind"] == "trait" else row["kind"]
    return f"suspect {kind}" if row["is_suspect"] else str(kind)


def _format_signed(name: str, digits: int) -> Callable[[Row], str]:
    return lambda row: f"{round(row[name], digits) + 0:+.{digits}f}"
