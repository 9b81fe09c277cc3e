"""The `changes` table: when a run changed abruptly, and why."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from rlgroup_frames._engine.registry import Tables, run_table
from rlgroup_frames._measures.base import map_metrics
from rlgroup_frames._measures.time.causes import PROVES, CauseFinder, SplitRecords
from rlgroup_frames._measures.time.events import Event, History, Move
from rlgroup_frames._measures.time.shifts import FEWEST_STEPS
from rlgroup_frames._transforms.frames import HUGE
from rlgroup_frames._transforms.success import Z_95
from rlgroup_frames.schema import TABLES

# Many metrics are measured at each event, so a lower z-score may be chance.
_PROVES_HARM = 3.0


@run_table(
    ["runs", "series", "metrics", "steps", "group_facts", "sample", "answers"],
    cached=True,
    version=3,
)
def changes(t: Tables) -> pl.DataFrame:
    rows = []
    for records, history in list_histories(t, 2 * FEWEST_STEPS):
        for event in history.find_events():
            if any(abs(move.z) >= PROVES for move in event.list_shifts()):
                rows += describe_event(records, event, event.list_shifts())
    return pl.DataFrame(rows, TABLES["changes"].schema)


def list_histories(t: Tables, fewest_steps: int) -> Iterator[tuple[SplitRecords, History]]:
    reward = pl.col("reward_max").max() - pl.col("reward_min").min()
    runs = t["steps"].group_by("run_id", "split", maintain_order=True)
    runs_found = runs.agg(span=reward, n=pl.col("step").count()).filter(pl.col("n") >= fewest_steps)
    spans = runs_found.collect().drop("n").rows()
    if not spans:
        return
    series = t["series"].collect().partition_by("run_id", "split", as_dict=True)
    curves = (
        t["metrics"].drop_nulls("role").select("run_id", "step", "value", metric="name").collect()
    )
    for run, split, span in spans:
        own = curves.filter(run_id=run) if split != "validation" else curves.clear()
        rows = pl.concat([series[run, split], own], how="diagonal")
        yield SplitRecords(t, run, split), History(rows, min(span or 1.0, HUGE))


def map_harm() -> dict[str, int]:
    """The direction in which each metric does harm."""
    signs = {"high": 1, "low": -1, None: 0}
    return {metric: signs[one.harmful] for metric, one in map_metrics().items()} | {"similarity": 1}


def _is_harmful(move: Move, cause: str) -> bool:
    # With a length reward, `paid_if_*` moves with the policy. It counts only if the grader changed.
    counts = cause == "grader" if move.metric.startswith("paid_if") else cause != "mix"
    return counts and map_harm().get(move.metric, 0) * move.z >= _PROVES_HARM


def describe_event(records: SplitRecords, event: Event, moves: list[Move]) -> list[dict[str, Any]]:
    """An event's rows of `changes`: the reward first, and then the clearest moves."""
    if not moves:
        return []
    explanation = CauseFinder(records, event).explain()
    ordered = sorted(moves, key=lambda move: (move.metric != "reward", -round(abs(move.z), 6)))
    return [
        {
            "run_id": records.run,
            "split": records.split,
            "data_source": move.data_source,
            "metric": move.metric,
            "step": event.step,
            "before": move.before,
            "after": move.after,
            "low": move.difference - Z_95 * move.error,
            "high": move.difference + Z_95 * move.error,
            "z": move.z,
            "cause": explanation.cause,
            "is_harmful": _is_harmful(move, explanation.cause),
            "evidence": explanation.evidence,
            "mix_part": explanation.mix,
            "within_part": explanation.within,
            "first_step_before": event.before[0],
            "last_step_after": event.after[-1],
            "example_before": explanation.examples[0],
            "example_after": explanation.examples[1],
        }
        for move in ordered
    ]
