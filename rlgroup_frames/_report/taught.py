"""What `rlgroup behaviors` prints: the ranked behaviors, and the tools."""

import polars as pl
from rich.console import Console
from rich.text import Text

from rlgroup_frames._queries.groups import Row
from rlgroup_frames._queries.taught import add_trends as add_trends
from rlgroup_frames._queries.taught import choose_behaviors
from rlgroup_frames._report import terminal
from rlgroup_frames._report.trends import draw_bars, format_level, format_name
from rlgroup_frames._words import shorten

_MOST_TOOLS = 15


def print_behaviors(out: Console, rows: pl.DataFrame, top: int, source: str | None) -> None:
    """`rows` are those of `behaviors`, with trends."""
    is_scope, chosen = pl.col("data_source").eq_missing(source), choose_behaviors(rows, top, source)
    for (run,), own in chosen.group_by("run_id", maintain_order=True):
        terminal.print_labeled(out, "Learned", f"{run}, {source}" if source else str(run))
        sizes = dict(
            own.filter(is_scope).select("kind", "n_rollouts").sort("n_rollouts").iter_rows()
        )
        if 0 < 1.5 * sizes.get("phrase", 0) < sizes.get("trait", 0):
            text = (
                f"Phrases are counted in a sample of whole groups ({sizes['phrase']:,} rollouts)."
            )
            terminal.print_labeled(out, "Sample", text)
        partly = own.filter(is_scope, "is_own", pl.col("n_rollouts") < sizes.get("trait", 0))
        for name, n in partly["name", "n_rollouts"].iter_rows():
            text = f"{shorten(name, 40)} is measured in {n:,} of {sizes['trait']:,} rollouts."
            terminal.print_labeled(out, "Sample", text)
        own = own.sort(~pl.col("is_suspect"), "rank")
        lines = pl.DataFrame([_tabulate(row, source) for row in own.to_dicts()])
        terminal.print_table(out, lines, 70, ["#", "start", "end", "from", "z", "adjusted z"])
        out.print()
    note = (
        "from is the step at which the behavior began to move. z says how certain it is that the "
        "behavior is rewarded (+) or penalized (-); beyond ±3 is rarely chance. adjusted z "
        "compares only siblings that are equally right and equally long. ! marks a likely hack: a "
        "phrase that began rare and has a high adjusted z."
    )
    if not rows["unearned_z"].count():
        note += (
            " This log has no adjusted z and no !, because they need reference answers. To see "
            "what the reward favors without them, run `rlgroup factors`."
        )
    terminal.print_labeled(out, "Key", Text(note, "dim"))


def print_tools(out: Console, rows: pl.DataFrame) -> None:
    """`rows` are those of `tools`."""
    for (run,), own in rows.group_by("run_id", maintain_order=True):
        out.print()
        text = f"{run}. effect is the reward with the tool, minus that of siblings without it."
        terminal.print_labeled(out, "Tools", text)
        shown = own.head(_MOST_TOOLS).select(
            "tool",
            pl.col("n_calls").alias("calls"),
            pl.col("n_errors").alias("errors"),
            pl.col("z").round(1),
            pl.col("effect").round(2),
            pl.col("commonest_error").alias("most common error"),
        )
        terminal.print_table(out, shown, 34)


def _tabulate(row: Row, source: str | None) -> dict[str, str]:
    where = f" in {shorten(row['data_source'], 16)}" if row["data_source"] != source else ""
    scores = {
        name: "–" if row[name] is None else f"{round(row[name], 1) + 0:+.1f}"
        for name in ("z", "unearned_z")
    }
    mark, rank = "!" if row["is_suspect"] else "", "" if where else row["rank"]
    return {
        "#": f"{mark}{rank}",
        "behavior": format_name(row, 46 - len(where)) + where,
        "trend": draw_bars(row["shares"], least_top=0.05) if len(row["shares"]) > 1 else "",
        "start": format_level(row, row["share_start"]),
        "end": format_level(row, row["share_end"]),
        "from": "–" if row["onset_step"] is None else str(row["onset_step"]),
        "z": scores["z"],
        "adjusted z": scores["unearned_z"],
    }
