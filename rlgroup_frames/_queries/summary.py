"""What was read of each run, and how it was interpreted."""

from collections import Counter
from collections.abc import Iterator

import msgspec
import polars as pl

from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._formats.nested import parse_object
from rlgroup_frames._queries.caveats import are_one_run, list_caveats, list_usual_caveats
from rlgroup_frames._queries.outline import Outline
from rlgroup_frames._tables.groups import right_share
from rlgroup_frames._transforms.frames import IS_TRAINING
from rlgroup_frames._transforms.groups import inferred_range
from rlgroup_frames.schema._quirks import Quirk


class Replay(msgspec.Struct):
    """How well a preset explains a run's logged advantages."""

    estimator: str | None
    ties: list[str]
    max_abs_error: float | None
    groups_explained: int
    groups_replayed: int
    reward_weights: dict[str, float] | None
    # Whether no group's rewards differ and no logged advantage is other than 0.
    is_all_zero: bool = False


class Answers(msgspec.Struct):
    """The form of the final answers in some data sources, and how well the grader agrees."""

    form: str | None
    data_sources: list[str]
    # The share that match the reference, and the share on which we and the grader agree.
    right_share: float | None
    agreement: float | None


class RunSummary(msgspec.Struct, kw_only=True):
    """What was read of one run, and how it was interpreted."""

    run_id: str
    format: str
    files: int
    fields: dict[str, str]
    # The columns whose values came from the files' paths.
    from_path: list[str]
    # Whether the log holds only some rollouts of each group.
    sampled: bool
    rollouts: int
    validation_rollouts: int
    steps: int
    groups: int
    smallest_group: int
    largest_group: int
    reward_mean: float | None
    reward_range: list[float | None]
    grouped_by: list[str]
    reward_range_is: str
    reward_weights: dict[str, float] | None
    reward_weights_are: str | None
    metric: str
    estimator: str
    repeated_rows: int
    caveats: list[str]
    # The caveats that apply to every log of this format.
    usual_caveats: list[str]
    is_home_made: bool
    # The files that the trainer's curves come from.
    curves: list[str]
    length_cap: str | None
    # The share of groups that phrases were counted in.
    sample_rate: float
    answers: list[Answers]
    replay: Replay | None
    # Empty unless all checks were run.
    outline: Outline = msgspec.field(default_factory=Outline)


class Lines(msgspec.Struct):
    read: int
    rejected: int
    skipped: dict[str, int]


def count_lines(t: Tables) -> Lines:
    files, skipped = t["log_files"].collect(), Counter[str]()
    for text in files["skipped"]:
        skipped.update(parse_object(text))
    rejected = t["rejects"].select(pl.len()).collect().item()
    return Lines(int(files["records"].sum()), rejected, dict(sorted(skipped.items())))


def list_skipped_files(t: Tables) -> dict[str, str]:
    """The files that were skipped, each with the reason."""
    return dict(t["log_files"].select("source_file", "passed_over").drop_nulls().collect().rows())


def summarize_runs(t: Tables) -> Iterator[RunSummary]:
    size, n, settings = pl.col("n_rollouts"), pl.col("n_scored"), t.settings
    low, high = inferred_range()
    figures = (
        t["group_facts"]
        .group_by("run_id")
        .agg(
            rollouts=size.sum(),
            validation_rollouts=size.filter(pl.col("split") == "validation").sum(),
            steps=pl.col("step").drop_nulls().n_unique(),
            first_step=pl.col("step").min(),
            interval=pl.col("step").unique().sort().diff().quantile(0.5, "higher").cast(pl.Int64),
            is_uneven=size.filter(IS_TRAINING).n_unique() > 1,
            groups=pl.len(),
            smallest_group=size.min(),
            largest_group=size.max(),
            reward_mean=((n * pl.col("reward_mean")).sum() / n.sum()).fill_nan(None),
            low=low,
            high=high,
            grouped_by=pl.col("grouped_by").unique().sort(),
            shares_texts=((pl.col("grouped_by") == "prompt") & (pl.col("n_references") > 1)).any(),
            max_error=pl.col("max_error").max(),
            explained=pl.col("explained").sum(),
            replayed=pl.col("explained").count(),
            is_all_zero=~((pl.col("signal") == "mixed") | (pl.col("max_logged") > 0)).any(),
        )
    )
    answers = _summarize_answers(t)
    curves = t["metrics"].select("run_id", "source_file").unique().sort("source_file").collect()
    counts = Counter[tuple[str, str]]()
    for run, name, number in t["coverage"].collect().iter_rows():
        counts[run, name] += number
    for run, number in t["repeated_steps"].select("run_id", size).collect().iter_rows():
        counts[run, "repeated_rows"] += number
    rows = t["runs"].join(figures, "run_id", maintain_order="left").collect().to_dicts()
    is_scattered = are_one_run(rows)
    for row in rows:
        run, weights = row["run_id"], parse_object(row["weights"]) or None
        replay = Replay(
            row["fitted"],
            row["ties"],
            row["max_error"],
            row["explained"],
            row["replayed"],
            weights,
            row["is_all_zero"],
        )
        row["sampled"] = Quirk.SAMPLED in row["quirks"]
        usual = list_usual_caveats(row, settings)
        row |= {
            "fields": parse_object(row["fields"]),
            "caveats": [*list_caveats(row, counts, settings, is_scattered), *usual],
            "usual_caveats": usual,
            "is_home_made": Quirk.HOME_MADE in row["quirks"],
        }
        yield RunSummary(
            **{name: row[name] for name in RunSummary.__struct_fields__ if name in row},
            reward_range=list(settings.reward_range or (row["low"], row["high"])),
            reward_range_is="declared" if settings.reward_range else "inferred",
            reward_weights=weights,
            reward_weights_are=row["weights_are"],
            answers=answers.get(run, []),
            curves=curves.filter(run_id=run)["source_file"].to_list(),
            metric=row["outcome"] or "reward",
            repeated_rows=counts[run, "repeated_rows"],
            replay=replay if counts[run, "logged_advantage"] else None,
        )


def _summarize_answers(t: Tables) -> dict[str, list[Answers]]:
    forms = (
        t["answer_steps"]
        .group_by("run_id", "form")
        .agg(
            data_sources=pl.col("data_source").drop_nulls().unique().sort(),
            right_share=right_share(),
            agreement=(pl.col("n_agreeing").sum() / pl.col("n_graded").sum()).fill_nan(None),
        )
        .sort("run_id", "form", nulls_last=True)
    )
    by_run = forms.collect().rows_by_key("run_id")
    return {run: [Answers(*row) for row in rows] for run, rows in by_run.items()}
