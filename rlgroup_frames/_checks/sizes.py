"""The check on group sizes."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Wording, check
from rlgroup_frames._checks.queries import (
    aggregate,
    count_rows,
    describe,
    list_evidence,
    select_whole_groups,
)
from rlgroup_frames._checks.regrouping import advise_regrouping, find_better_grouping
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._tables.runs import has_quirk
from rlgroup_frames._transforms.frames import IS_TRAINING, SPLIT_KEY, STEP_KEY
from rlgroup_frames._words import pluralize
from rlgroup_frames.schema._launches import LAUNCH_ENDING
from rlgroup_frames.schema._quirks import Quirk

_BY_TEXT = pl.col("grouped_by") == "prompt"
# A run that was restarted within this many steps is a false start.
_FALSE_START = 5
_KINDS = {
    "swallowed": "covering a whole step",
    "split": "split off from their siblings",
    "small": "too small",
    "repeated": "in a step that seems to be logged twice, as after a resume",
    "merged": "merged",
    "large": "too large",
}
_NEEDED = [
    *(*STEP_KEY, "group_id", "source_file", "source_line", "grouped_by", "data_source"),
    *("task_id", "prompt_key", "reference_key", "n_rollouts", "n_references"),
]


# A prompt is rarely sampled more often than this in one step.
_MOST_DRAWS = 4
_FEW = 0.05


@check("warning", "groups", needs={"rollouts": ["group_id"], "group_facts": []})
def irregular_group_size(t: Tables, _: float) -> Evidence:
    """Some groups are larger or smaller than the run's usual size. Groups may have been merged or
    split, or a step logged twice. A whole step can also become one group if all its prompts have
    the same text, as in image tasks.

    Merged groups share a baseline that fits neither. A partial group has a noisy baseline, and a
    single rollout has none.

    It is only info if sizes vary by design, or if a prompt was sampled twice in one step and the
    log has no group id. So are odd sizes in validation, in a step that is still being written, and
    in a batch that an evaluation partly overwrote.

    Compare with the configured group size, and log an id for each group.
    """
    groups = select_whole_groups(t).select(_NEEDED)
    if _are_all_alike(groups):
        return Evidence(count_rows(groups))
    size, usual, kind = pl.col("n_rollouts"), pl.col("usual_size"), pl.col("kind")
    evaluated = (~IS_TRAINING).any().over("run_id", "step")
    groups = groups.with_columns(_overwritten=evaluated & has_quirk(t, Quirk.EVALUATION_OVERWRITES))
    odd = _find_irregular(_add_usual_size(groups)).collect()
    if odd.is_empty():
        return Evidence(count_rows(groups))
    drawn_again = (kind == "merged") & pl.col("grouped_by").is_in(["prompt", "task", "input"])
    drawn_again &= (size <= _MOST_DRAWS * usual) & (pl.col("n_references") <= 1)
    excused = drawn_again | ~pl.col("_dominant") | ~IS_TRAINING
    excused |= (kind == "small") & (pl.col("_unfinished").fill_null(False) | pl.col("_overwritten"))
    detail = pl.coalesce(
        pl.when(kind == "swallowed").then(
            describe("all {} rollouts of the step have one prompt", size)
        ),
        pl.when(kind == "split").then(
            pl.lit("a single rollout, though the step has more of its task")
        ),
        describe("size {}, where the usual size is {}", size, usual),
    )
    # If a few groups merely lack a rollout, the grouping is right.
    are_stragglers = (odd["kind"] == "small").all() and len(odd) < _FEW * count_rows(groups)
    odd = odd.with_columns(
        drawn_again=drawn_again,
        serious=kind.is_in(["swallowed", "split"]) | ~excused,
        better_grouping=pl.lit(None if are_stragglers else find_better_grouping(t, odd), pl.String),
    )
    columns = [kind, size, usual, "drawn_again", "serious", "better_grouping"]
    return Evidence(count_rows(groups), list_evidence(odd, detail, *columns))


@irregular_group_size.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    counts = found["kind"].value_counts().sort("count", "kind", descending=True)
    kinds = ", ".join(f"{n:,} {_KINDS[name]}" for name, n in counts.iter_rows())
    message = f"The size is unusual in {pluralize(len(found), 'group')}: {kinds}."
    if found["drawn_again"].any():
        message += (
            " A prompt that is drawn twice in a step is one group in this log, but the trainer may "
            "have kept two."
        )
    is_before_restart = pl.col("run_id").str.contains(LAUNCH_ENDING)
    n_steps = aggregate(t["group_facts"].filter(is_before_restart), pl.col("step").n_unique())
    if aggregate(found, is_before_restart.all()) and n_steps <= _FALSE_START:
        message += " These few steps were redone after a restart, and may cover several attempts."
        return Wording(message, "info", "Nothing, if the run after the last restart is healthy.")
    return Wording(
        message, "warning" if found["serious"].any() else "info", advise_regrouping(t, found)
    )


def _are_all_alike(groups: pl.LazyFrame) -> bool:
    """A quick test: each split has one group size above 1, and each step has several groups."""
    size = pl.col("n_rollouts")
    counts = groups.group_by(*STEP_KEY, size).len()
    is_even = (size > 1) & (pl.col("len") > 1) & (size.n_unique().over(SPLIT_KEY) == 1)
    return bool(aggregate(counts, is_even.all()))


def _find_irregular(groups: pl.LazyFrame) -> pl.LazyFrame:
    """The irregular groups, with their `kind`. `_unfinished` marks a last step that is short."""
    size, usual, step = pl.col("n_rollouts"), pl.col("usual_size"), pl.col("step")
    scattered, even, rows = pl.col("_scattered"), pl.col("_even"), pl.col("_rows")
    identity = pl.coalesce("task_id", "prompt_key")
    siblings = pl.len().over(*STEP_KEY, identity, "reference_key")
    groups = groups.with_columns(
        _scattered=(size == 1) & identity.is_not_null() & (siblings > 1) & IS_TRAINING,
        _even=((size.n_unique() == 1) & (pl.len() > 2)).over(STEP_KEY) & (size > 1),
        _rows=size.sum().over(STEP_KEY),
        _at_end=((step == step.min()) | (step == step.max())).over(SPLIT_KEY),
    )
    swallowed = (
        (rows == size)
        & _BY_TEXT
        & (size > 1)
        & (
            (pl.col("n_references") > 1)
            | (size > usual)
            | ((size >= 16) & (pl.col("prompt_key").n_unique().over(SPLIT_KEY) == 1))
        )
    )
    # A data source may have its own group size, and a run may change its size permanently.
    source = [*SPLIT_KEY, "data_source"]
    alike = pl.len().over(*source, size)
    own = (size > 1) & (alike > 2) & (alike > 0.8 * pl.len().over(source))
    lasting = ((even & pl.col("_at_end")).any() & (step.filter(even).n_unique() > 1)).over(
        *SPLIT_KEY, size
    )
    multiple = size % usual == 0
    cases = [
        (swallowed, "swallowed"),
        (scattered & ((usual > 1) | (scattered.mean().over(SPLIT_KEY) > 0.5)), "split"),
        ((size == usual) | own | (even & (lasting | ~multiple)), "regular"),
        (size < usual, "small"),
        (multiple & even, "repeated"),
        (multiple, "merged"),
    ]
    return groups.with_columns(
        kind=pl.coalesce(
            *(pl.when(case).then(pl.lit(name)) for case, name in cases), pl.lit("large")
        ),
        _unfinished=((step == step.max()) & (rows < rows.max())).over(SPLIT_KEY),
    ).filter(pl.col("kind") != "regular")


def _add_usual_size(groups: pl.LazyFrame) -> pl.LazyFrame:
    """Add `usual_size`, and `_dominant`: whether it is common enough to be the configured one."""
    size, n, rows = pl.col("n_rollouts"), pl.col("n"), pl.col("rows")
    sizes = (
        groups.group_by(*SPLIT_KEY, "n_rollouts")
        .agg(n=pl.len(), rows=size.sum(), by_text=_BY_TEXT.all())
        .with_columns(share=rows / rows.sum().over(SPLIT_KEY))
        # Grouping by text errs by merging, so count groups there. Ids err by splitting, so count
        # rollouts there. Either way, the faulty groups get the fewest votes.
        .with_columns(votes=pl.when("by_text").then(n).otherwise(rows))
        .with_columns(
            votes=pl.when((size > 1) | (pl.col("share") > 0.75)).then("votes").otherwise(0)
        )
        .sort("votes", "n", -size)
        .group_by(SPLIT_KEY)
        .agg(usual_size=size.last(), _dominant=(n.last() > 1) & (pl.col("share").last() >= 0.5))
    )
    return groups.join(sizes, SPLIT_KEY, nulls_equal=True, maintain_order="left")
