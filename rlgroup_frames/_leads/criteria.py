"""Finds reward components that fall while the total reward rises."""

from collections.abc import Iterator

import polars as pl

from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._leads.story import SYMPTOM, Story, make_run_story
from rlgroup_frames._words import format_number, list_some, shorten
from rlgroup_frames.schema._factors import TOTAL

_POINTS = 3.0


def check_criteria(t: Tables, run_id: str | None) -> Iterator[Story]:
    """One info lead for each such component: about the whole run, or else about a data source."""
    rows = t["reward_factors"].filter(pl.col("run_id").eq_missing(run_id)).collect()
    for row in rows.filter("target_falls").unique("target", maintain_order=True).to_dicts():
        source, name = row["data_source"], f"`{shorten(row['target'], 60)}`"
        own = rows.filter(pl.col("data_source").eq_missing(source))
        start, end = own.filter(target=TOTAL).select("target_start", "target_end").row(0)
        opening = "The" if source is None else f"In {shorten(source, 40)}: the"
        context = "These are the means of the first and the last quarter of the steps."
        if traded := own.filter("is_trade", target=row["target"])["factor"].to_list():
            context += f" Rewarded at the cost of {name}: {list_some(traded)}."
        lead = Lead(
            run_id=run_id,
            severity="info",
            check="shifted-measure",
            measure=name,
            sentence=f"{opening} component {name} falls from "
            f"{format_number(row['target_start'])} to "
            f"{format_number(row['target_end'])}, while the reward rises from "
            f"{format_number(start)} to {format_number(end)}.",
            context=context,
            advice="Run `rlgroup factors` to see what is rewarded instead. If you do not want that "
            "trade, give this component more weight.",
            count=row["n_rollouts"] or 0,
            data_source=source,
        )
        yield make_run_story(lead, _POINTS, depth=SYMPTOM)
