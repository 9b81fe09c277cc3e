"""What the reward pays for, for the terminal."""

import math

import polars as pl
from rich.console import Console
from rich.text import Text

from rlgroup_frames._queries.groups import Row
from rlgroup_frames._report import terminal
from rlgroup_frames._words import clipped, listed, percent, rounded
from rlgroup_frames.schema._conversation import SAMPLED_CHARS
from rlgroup_frames.schema._factors import FEWEST_GROUPS, RIGHT_ANSWER, TOTAL

_IS_CLEAR = (pl.col("low") > 0) | (pl.col("high") < 0)
_KEY = (
    "An effect compares siblings, with the other factors held fixed. The reward's components are "
    "held fixed only for each other. The 95% intervals allow for the number of factors. "
    f"Format is read from the first and last {SAMPLED_CHARS // 2:,} characters."
)
_CAUTION = (
    "This shows what is rewarded, not what is undeserved: longer or tidier responses may really be "
    "better. Read a group with `rlgroup show` to judge that."
)


def print_factors(out: Console, rows: pl.DataFrame, source: str | None) -> None:
    """`rows` are those of `reward_factors`. Each run is shown for one data source, or for all."""
    for (run,), of_run in rows.group_by("run_id", maintain_order=True):
        own = of_run.filter(pl.col("data_source").eq_missing(source))
        terminal.labelled(out, "Run", _describe_run(str(run), source, own.row(0, named=True)))
        for _, scored in own.group_by("target", maintain_order=True):
            _print_target(out, scored)
        _print_losses(out, own)
        if sources := of_run["data_source"].drop_nulls().unique(maintain_order=True).to_list():
            text = f"Each may have its own grader. Add --source with one of: {listed(sources, 6)}."
            if source is None:
                terminal.labelled(out, "Sources", text)
        out.print()
    if rows["effect"].count():
        terminal.labelled(out, "Key", Text(_KEY, "dim"))
        terminal.labelled(out, "Caution", _CAUTION)


def _describe_run(run: str, source: str | None, first: Row) -> str:
    name = ", ".join(clipped(part, 60) for part in (run, source) if part)
    if not first["n_rollouts"]:
        return name
    sample = "a sample of whole groups, with " if first["is_sampled"] else ""
    return f"{name}: {sample}{first['n_rollouts']:,} scored rollouts that have siblings"


def _print_target(out: Console, rows: pl.DataFrame) -> None:
    first = rows.row(0, named=True)
    is_total = first["target"] == TOTAL
    label, name = ("Reward", "The total") if is_total else ("Part", clipped(first["target"], 60))
    out.print()
    if first["spread"] is None:
        return terminal.labelled(out, label, f"{name} cannot be fitted. {first['note']}")
    text = f"{name} differs among siblings by {first['spread']:.2g} (standard deviation)."
    if (share := first["surface_share"]) is not None:
        text += f" Length and format alone explain {percent(round(share, 2))} of its advantage"
        text += " in held-out groups." if is_total else "."
    if is_total and RIGHT_ANSWER not in rows["factor"]:
        text += " No references tell right from wrong here, so that is not held fixed."
    terminal.labelled(out, label, text)
    # A component lists only what is clear, since there may be many.
    shown = rows.drop_nulls("effect") if is_total else rows.filter(_IS_CLEAR)
    shown = shown.sort(pl.col("kind") == "component", ~_IS_CLEAR, -pl.col("effect").abs(), "name")
    if len(shown):
        lines = pl.DataFrame([_tabulate(row) for row in shown.to_dicts()])
        terminal.table(out, lines, 40, ["effect", "low", "high", "groups"], indent=True)
    elif rows["effect"].count():
        terminal.labelled(out, "", "No factor has a clear effect on it.")
    is_rare = pl.col("n_groups").is_between(1, FEWEST_GROUPS - 1)
    if is_total and (rare := rows.filter(is_rare)["factor"].to_list()):
        terminal.labelled(out, "", f"Too few groups differ in these: {listed(rare, 20)}.")
    noted = (rows.filter(~is_rare) if is_total else shown).drop_nulls("note")
    for note, factors in noted.group_by("note", maintain_order=True).agg("factor").rows():
        terminal.labelled(out, "", f"{listed([clipped(f, 40) for f in factors], 20)}: {note}")
    return None


def _tabulate(row: Row) -> dict[str, str]:
    is_part = row["kind"] == "component"
    # A component has a scale of its own.
    scale = max(abs(row["low"]), abs(row["high"])) if is_part else 0
    digits = max(0, 2 - math.floor(math.log10(scale or row["spread"])))
    verdict = "pays" if row["low"] > 0 else "costs" if row["high"] < 0 else ""
    return {
        "factor": row["factor"] + " (component)" * (is_part and "(component)" not in row["factor"]),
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
        total = _tell_course(rows.row(0, named=True))
        for row in falling.unique("target", maintain_order=True).to_dicts():
            text = f"{clipped(row['target'], 60)} falls ({_tell_course(row)}) while the total rises"
            text += f" ({total}), from the first quarter of the steps to the last."
            terminal.labelled(out, "Falls", text)
    elif rows["target_falls"].count():
        terminal.labelled(out, "Falls", "No criterion clearly falls while the total rises.")
    for (factor,), own in traded.group_by("factor", maintain_order=True):
        text = f"{factor} raises the total, and lowers {listed(own['target'])}."
        terminal.labelled(out, "Trade", text)


def _tell_course(row: Row) -> str:
    return f"{rounded(row['target_start'])} → {rounded(row['target_end'])}"
