"""What `rlgroup factors` prints: the effect of each factor on the reward."""

import math
import textwrap

import polars as pl
from rich.console import Console
from rich.text import Text

from rlgroup_frames._queries.groups import Row
from rlgroup_frames._report import terminal
from rlgroup_frames._words import format_number, format_share, list_some, shorten
from rlgroup_frames.schema._conversation import SAMPLED_CHARS
from rlgroup_frames.schema._factors import FEWEST_GROUPS, RIGHT_ANSWER, TOTAL

_IS_CLEAR = (pl.col("low") > 0) | (pl.col("high") < 0)
_KEY = (
    "An effect is the difference between siblings, with the other factors held fixed. Components "
    "are fitted separately from those factors. Low to high is a 95% interval, widened for the "
    f"number of factors. Format is read from the first and last {SAMPLED_CHARS // 2:,} characters."
)
_CAUTION = (
    "A rewarded factor is not always a flaw: longer or tidier responses may really be better. Read "
    "a group with `rlgroup show` to judge that."
)


def print_factors(out: Console, rows: pl.DataFrame, source: str | None) -> None:
    """`rows` are those of `reward_factors`. Each run is shown for one data source, or for all."""
    for (run,), of_run in rows.group_by("run_id", maintain_order=True):
        own = of_run.filter(pl.col("data_source").eq_missing(source))
        terminal.print_labeled(out, "Run", _describe_run(str(run), source, own.row(0, named=True)))
        for _, scored in own.group_by("target", maintain_order=True):
            _print_target(out, scored)
        _print_losses(out, own)
        sources = of_run["data_source"].drop_nulls().unique(maintain_order=True)
        if source is None and len(sources):
            text = (
                f"Each may have its own grader. Add --source with one of: {list_some(sources, 6)}."
            )
            terminal.print_labeled(out, "Sources", text)
        out.print()
    if rows["effect"].count():
        terminal.print_labeled(out, "Key", Text(_KEY, "dim"))
        terminal.print_labeled(out, "Caution", _CAUTION)


def _describe_run(run: str, source: str | None, first: Row) -> str:
    name = ", ".join(shorten(part, 60) for part in (run, source) if part)
    if not first["n_rollouts"]:
        return name
    sample = "a sample of whole groups, with " if first["is_sampled"] else ""
    return f"{name}: {sample}{first['n_rollouts']:,} scored rollouts that have siblings"


def _print_target(out: Console, rows: pl.DataFrame) -> None:
    first = rows.row(0, named=True)
    is_total = first["target"] == TOTAL
    name = "The total" if is_total else f"The component {shorten(first['target'], 60)}"
    out.print()
    if first["spread"] is None:
        return terminal.print_labeled(out, "Reward", f"{name} cannot be fitted. {first['note']}")
    text = f"{name} differs among siblings by {first['spread']:.2g} (standard deviation)."
    if (share := first["surface_share"]) is not None:
        text += f" Length and format alone explain {format_share(round(share, 2))} of its advantage"
        text += " in held-out groups." if is_total else "."
    if is_total and RIGHT_ANSWER not in rows["factor"]:
        text += " Without reference answers, correctness cannot be held fixed."
    terminal.print_labeled(out, "Reward", text)
    # For a component, list only the clear effects, since there may be many components.
    shown = rows.drop_nulls("effect") if is_total else rows.filter(_IS_CLEAR)
    shown = shown.sort(pl.col("kind") == "component", ~_IS_CLEAR, -pl.col("effect").abs(), "name")
    if len(shown):
        lines = pl.DataFrame([_tabulate(row) for row in shown.to_dicts()])
        terminal.print_table(out, lines, 40, ["effect", "low", "high", "groups"], indent=True)
    elif rows["effect"].count():
        terminal.print_labeled(out, "", "No factor has a clear effect on it.")
    is_rare = pl.col("n_groups").is_between(1, FEWEST_GROUPS - 1)
    if is_total and (rare := rows.filter(is_rare)["factor"].to_list()):
        terminal.print_labeled(
            out, "", f"Too few groups have siblings that differ in: {list_some(rare, 20)}."
        )
    noted = (rows.filter(~is_rare) if is_total else shown).drop_nulls("note")
    for note, factors in noted.group_by("note", maintain_order=True).agg("factor").rows():
        terminal.print_labeled(
            out, "", f"{list_some([shorten(f, 40) for f in factors], 20)}: {note}"
        )
    return None


def _tabulate(row: Row) -> dict[str, str]:
    is_component = row["kind"] == "component"
    # A component has a scale of its own.
    scale = max(abs(row["low"]), abs(row["high"])) if is_component else 0
    digits = max(0, 2 - math.floor(math.log10(scale or row["spread"])))
    verdict = "rewarded" if row["low"] > 0 else "penalized" if row["high"] < 0 else ""
    name = row["factor"]
    if name.endswith('"'):
        # A theme is named by a whole sentence, whose start is enough here.
        name = textwrap.shorten(name[:-1], 37, placeholder=" …") + '"'
    return {
        "factor": name + " (component)" * (is_component and "(component)" not in name),
        "for": row["per"],
        **{end: f"{round(row[end], digits) + 0:+,.{digits}f}" for end in ("effect", "low", "high")},
        "groups": f"{row['n_groups']:,}",
        "": verdict,
    }


def _print_losses(out: Console, rows: pl.DataFrame) -> None:
    falling, traded = rows.filter("target_falls"), rows.filter("is_trade")
    if rows["target_falls"].count() or len(traded):
        out.print()
    if len(falling):
        total = _describe_trend(rows.row(0, named=True))
        for row in falling.unique("target", maintain_order=True).to_dicts():
            text = (
                f"{shorten(row['target'], 60)} falls ({_describe_trend(row)}) while the total rises"
            )
            text += f" ({total}), from the first quarter of the steps to the last."
            terminal.print_labeled(out, "Falls", text)
    elif rows["target_falls"].count():
        terminal.print_labeled(out, "Falls", "No component clearly falls while the total rises.")
    for (factor,), own in traded.group_by("factor", maintain_order=True):
        text = f"{factor} raises the total, and lowers {list_some(own['target'])}."
        terminal.print_labeled(out, "Trade", text)


def _describe_trend(row: Row) -> str:
    return f"{format_number(row['target_start'])} → {format_number(row['target_end'])}"
