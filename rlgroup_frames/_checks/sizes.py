"""The check on how large groups are."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Wording, check
from rlgroup_frames._checks.queries import height, listing, one, whole_groups, worded
from rlgroup_frames._checks.regrouping import advice, better_grouping
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._tables.runs import has_quirk
from rlgroup_frames._transforms.frames import IS_TRAINING, SPLIT_KEY, STEP_KEY
from rlgroup_frames._words import counted
from rlgroup_frames.schema._launches import LAUNCH_ENDING
from rlgroup_frames.schema._quirks import Quirk

_BY_TEXT = pl.col("grouped_by") == "prompt"
# A launch of no more steps than this is a false start.
_FALSE_START = 5
_KINDS = {
    "swallowed": "swallowing a step",
    "split": "split off",
    "small": "too small",
    "repeated": "in a step that seems to be logged twice, as after a resume",
    "merged": "merged",
    "large": "too large",
}
_NEEDED = [
    *(*STEP_KEY, "group_id", "source_file", "source_line", "grouped_by", "data_source"),
    *("task_id", "prompt_key", "reference_key", "n_rollouts", "n_references"),
]


# One prompt is hardly drawn more often than this in a step.
_MOST_DRAWS = 4
_FEW = 0.05


@check("warning", "groups", needs={"rollouts": ["group_id"], "group_facts": []})
def irregular_group_size(t: Tables, _: float) -> Evidence:
    """Groups larger or smaller than the run's usual size: merged, split, a step logged twice, or
    one text swallowing a whole step, as in image tasks whose text is all alike.

    Merged groups share a baseline that fits neither. Fragments have a noisy one, and a lone
    rollout has none.

    When a prompt was drawn twice and the log has no id to tell the draws apart, when sizes vary
    by design, in validation, in a step still being written, or where an evaluation overwrote part
    of a batch. These are only info.

    Compare with the configured group size, and log a group id for each draw.
    """
    groups = whole_groups(t).select(_NEEDED)
    if _are_all_alike(groups):
        return Evidence(height(groups))
    size, usual, kind = pl.col("n_rollouts"), pl.col("usual_size"), pl.col("kind")
    evaluated = (~IS_TRAINING).any().over("run_id", "step")
    groups = groups.with_columns(_overwritten=evaluated & has_quirk(t, Quirk.EVALUATION_OVERWRITES))
    odd = _odd(_with_usual_size(groups)).collect()
    if odd.is_empty():
        return Evidence(height(groups))
    drawn_again = (kind == "merged") & pl.col("grouped_by").is_in(["prompt", "task", "input"])
    drawn_again &= (size <= _MOST_DRAWS * usual) & (pl.col("n_references") <= 1)
    excused = drawn_again | ~pl.col("_dominant") | ~IS_TRAINING
    excused |= (kind == "small") & (pl.col("_unfinished").fill_null(False) | pl.col("_overwritten"))
    detail = pl.coalesce(
        pl.when(kind == "swallowed").then(worded("one text covers the step's {} rollouts", size)),
        pl.when(kind == "split").then(pl.lit("alone, though its task recurs in the step")),
        worded("size {}, where the usual size is {}", size, usual),
    )
    # A few groups that lack a rollout say nothing against the key.
    are_stragglers = (odd["kind"] == "small").all() and len(odd) < _FEW * height(groups)
    odd = odd.with_columns(
        drawn_again=drawn_again,
        serious=kind.is_in(["swallowed", "split"]) | ~excused,
        better_grouping=pl.lit(None if are_stragglers else better_grouping(t, odd), pl.String),
    )
    columns = [kind, size, usual, "drawn_again", "serious", "better_grouping"]
    return Evidence(height(groups), listing(odd, detail, *columns))


@irregular_group_size.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    counts = found["kind"].value_counts().sort("count", "kind", descending=True)
    kinds = ", ".join(f"{n:,} {_KINDS[name]}" for name, n in counts.iter_rows())
    message = f"The size is unusual in {counted(len(found), 'group')}: {kinds}."
    if found["drawn_again"].any():
        message += " The log cannot tell two draws of one prompt apart; the trainer may have."
    is_set_apart = pl.col("run_id").str.contains(LAUNCH_ENDING)
    n_steps = one(t["group_facts"].filter(is_set_apart), pl.col("step").n_unique())
    if one(found, is_set_apart.all()) and n_steps <= _FALSE_START:
        message += " These are a few superseded steps, which may hold several false starts."
        return Wording(message, "info", "Nothing, if the run's latest launch is sound.")
    return Wording(message, "warning" if found["serious"].any() else "info", advice(t, found))


def _are_all_alike(groups: pl.LazyFrame) -> bool:
    """Whether each split has one size above 1, and each step several groups. Then none is odd."""
    size = pl.col("n_rollouts")
    counts = groups.group_by(*STEP_KEY, size).len()
    is_even = (size > 1) & (pl.col("len") > 1) & (size.n_unique().over(SPLIT_KEY) == 1)
    return bool(one(counts, is_even.all()))


def _odd(groups: pl.LazyFrame) -> pl.LazyFrame:
    """The irregular groups, with their `kind`, and `_unfinished` for a short last step."""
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
    # A source may have a size of its own, and a run may change its size for good.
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


def _with_usual_size(groups: pl.LazyFrame) -> pl.LazyFrame:
    """Add `usual_size`, and `_dominant`: whether it is common enough to be the configured one."""
    size, n, rows = pl.col("n_rollouts"), pl.col("n"), pl.col("rows")
    sizes = (
        groups.group_by(*SPLIT_KEY, "n_rollouts")
        .agg(n=pl.len(), rows=size.sum(), by_text=_BY_TEXT.all())
        .with_columns(share=rows / rows.sum().over(SPLIT_KEY))
        # Text merges groups and ids split them, so each kind of fault gets the fewest votes.
        .with_columns(votes=pl.when("by_text").then(n).otherwise(rows))
        .with_columns(
            votes=pl.when((size > 1) | (pl.col("share") > 0.75)).then("votes").otherwise(0)
        )
        .sort("votes", "n", -size)
        .group_by(SPLIT_KEY)
        .agg(usual_size=size.last(), _dominant=(n.last() > 1) & (pl.col("share").last() >= 0.5))
    )
    return groups.join(sizes, SPLIT_KEY, nulls_equal=True, maintain_order="left")
