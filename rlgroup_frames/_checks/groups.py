"""Checks on which rollouts form a group."""

import polars as pl

from rlgroup_frames._checks.base import Result, Skipped, check, evidence, worded
from rlgroup_frames._checks.regrouping import better_grouping
from rlgroup_frames._derive.dataset import Dataset
from rlgroup_frames._transforms.frames import IS_TRAINING, STEP_KEY
from rlgroup_frames._words import counted

_KINDS = {"n_tasks": "tasks", "n_references": "reference answers", "n_sources": "data sources"}
_KINDS["n_prompts"] = "prompts"
_SERIES = ["run_id", "split"]
_BY_TEXT = pl.col("grouped_by") == "prompt"


@check("error", "groups")
def mixed_prompt_group(data: Dataset, _: float) -> Result:
    """A group whose rollouts have different tasks, reference answers, data sources or prompts.

    Its baseline mixes easy and hard problems, so the advantage rewards drawing the easy one.

    When each rollout words the same task anew, as with a simulated user; that is not reported.
    Where the group was formed here and not by the trainer, only these figures suffer, and it is
    a warning.

    Regroup with --group-by. If the trainer used these groups, fix how it assigns ids.
    """
    groups = data.facts
    if not any(map(data.has, ["prompt_key", "task_id", "reference_key"])):
        raise Skipped("no prompts or tasks", "Log `prompt` or `task_id`, or map one with --column.")
    prompts, size = pl.col("n_prompts"), pl.col("n_rollouts")
    other = pl.any_horizontal(pl.col(name) > 1 for name in list(_KINDS)[:3])
    source = [*_SERIES, "data_source"]
    reworded = (
        (pl.col("grouped_by") == "input")
        | ((pl.col("n_tasks") == 1) & (prompts > 0.75 * size) & (size > 2))
        | ((prompts.sum() > 0.75 * size.sum()) & ((prompts > 1).mean() > 0.5)).over(source)
    )
    suspects = groups.with_columns(_sure=other | ~reworded).filter(other | (prompts > 1))
    if suspects.is_empty():
        return Result(len(groups))
    mixed = suspects.filter("_sure")
    better = better_grouping(data, mixed if len(mixed) else suspects, one_text=mixed.is_empty())
    if better and mixed.is_empty():
        mixed = suspects
    if mixed.is_empty():
        note = f"The prompt is worded anew within {counted(len(suspects), 'group')} of one task."
        return Result(len(groups), message=note)
    kinds = (pl.when(pl.col(n) > 1).then(worded(f"{{}} {kind}", n)) for n, kind in _KINDS.items())
    detail = worded(
        "{} rollouts hold {}", size, pl.concat_str(kinds, separator=", ", ignore_nulls=True)
    )
    found = evidence(mixed, detail, "n_rollouts", *_KINDS)
    action = f"--group-by {better} gives even groups of one task each." if better else None
    # TRL groups by position, and NeMo RL by prompt.
    theirs = [run.name for run in data.runs if run.format in ("trl", "nemo-rl")]
    used = (pl.col("grouped_by") == "logged id") | pl.col("run_id").is_in(theirs)
    if data.settings.group_by == "auto" and mixed.select(used.any()).item():
        return Result(
            len(groups), found, "The log's own groups span different problems.", action=action
        )
    message = f"Grouping by {mixed['grouped_by'][0]} joins different problems."
    if not better and (mixed["grouped_by"] == "prompt").all():
        action = "One text covers several tasks. Log a group id, and name it with --group-by."
    return Result(len(groups), found, message, severity="warning", action=action)


@check("warning", "groups")
def irregular_group_size(data: Dataset, _: float) -> Result:
    """Groups larger or smaller than the run's usual size: merged, split, or one text swallowing a
    whole step, as in image tasks whose text is all alike.

    Merged groups share a baseline that fits neither. Fragments have a noisy one, and a lone
    rollout has none.

    When a prompt was drawn twice and the log has no id to tell the draws apart, when sizes vary
    by design, in validation, or in a step still being written. These are only info.

    Compare with the configured group size, and log a group id for each draw.
    """
    if not data.has("group_id"):
        raise Skipped("nothing to group by", "Log a group id, task or prompt, or set --group-by.")
    size, usual, kind = pl.col("n_rollouts"), pl.col("usual_size"), pl.col("kind")
    groups = _with_usual_size(data.facts.lazy().select(*_NEEDED))
    alone = pl.len().over(STEP_KEY) == 1
    swallowed = (alone & _BY_TEXT & (size > 1)) & (
        (pl.col("n_references") > 1)
        | (size > usual)
        | ((size >= 16) & (pl.col("prompt_key").n_unique().over(_SERIES) == 1))
    )
    identity = pl.coalesce("task_id", "prompt_key")
    siblings = pl.when(identity.is_not_null()).then(
        pl.len().over(*STEP_KEY, identity, "reference_key")
    )
    scattered = ((size == 1) & (siblings > 1) & IS_TRAINING).fill_null(False)
    # A source may have a size of its own, and a resumed run a new one.
    source = [*_SERIES, "data_source"]
    own = (size > 1) & (
        ((size.n_unique() == 1) & (pl.len() > 2)).over(STEP_KEY)
        | (
            (pl.len().over(*source, size) > 2)
            & (pl.len().over(*source, size) > 0.8 * pl.len().over(source))
        )
    )
    odd = (
        groups.with_columns(_scattered=scattered, _step_rows=size.sum().over(STEP_KEY))
        .with_columns(
            kind=pl.when(swallowed)
            .then(pl.lit("swallowed"))
            .when(
                pl.col("_scattered")
                & ((usual > 1) | (pl.col("_scattered").mean().over(_SERIES) > 0.5))
            )
            .then(pl.lit("split"))
            .when((size == usual) | own)
            .then(None)
            .when(size < usual)
            .then(pl.lit("small"))
            .when(size % usual == 0)
            .then(pl.lit("merged"))
            .otherwise(pl.lit("large")),
            _unfinished=(pl.col("step") == pl.col("step").max().over(_SERIES))
            & (pl.col("_step_rows") < pl.col("_step_rows").max().over(_SERIES)),
        )
        .filter(kind.is_not_null())
        .collect()
    )
    if odd.is_empty():
        return Result(len(data.facts))
    drawn_again = (kind == "merged") & pl.col("grouped_by").is_in(["prompt", "task", "input"])
    drawn_again &= (size <= 4 * usual) & (pl.col("n_references") <= 1)
    excused = drawn_again | ~pl.col("_dominant") | ~IS_TRAINING
    excused |= (kind == "small") & pl.col("_unfinished").fill_null(False)
    serious = odd.select((kind.is_in(["swallowed", "split"]) | ~excused).any()).item()
    detail = pl.coalesce(
        pl.when(kind == "swallowed").then(worded("one text covers the step's {} rollouts", size)),
        pl.when(kind == "split").then(pl.lit("alone, though its task recurs in the step")),
        worded("size {}, where the usual size is {}", size, usual),
    )
    words = {"swallowed": "swallowing a step", "split": "split off", "merged": "merged"}
    words |= {"small": "too small", "large": "too large"}
    counts = odd["kind"].value_counts().sort("count", "kind", descending=True)
    message = ", ".join(f"{n:,} {words[name]}" for name, n in counts.iter_rows()) + "."
    if odd.select(drawn_again.any()).item():
        message += " The log cannot tell two draws of one prompt apart; the trainer may have."
    better = better_grouping(data, odd)
    return Result(
        len(data.facts),
        evidence(odd, detail, "kind", "n_rollouts", "usual_size"),
        message,
        severity="warning" if serious else "info",
        action=f"--group-by {better} gives even groups of one task each." if better else None,
    )


_NEEDED = [
    *(*STEP_KEY, "group_id", "source_file", "source_line", "grouped_by", "data_source"),
    *("task_id", "prompt_key", "reference_key", "n_rollouts", "n_references"),
]


def _with_usual_size(groups: pl.LazyFrame) -> pl.LazyFrame:
    """Add `usual_size`, and `_dominant`: whether it is common enough to be the configured one."""
    size, n, rows = pl.col("n_rollouts"), pl.col("n"), pl.col("rows")
    sizes = (
        groups.group_by(*_SERIES, "n_rollouts")
        .agg(n=pl.len(), rows=size.sum(), by_text=_BY_TEXT.all())
        .with_columns(share=rows / rows.sum().over(_SERIES))
        # Text merges groups and ids split them, so each kind of fault gets the fewest votes.
        .with_columns(votes=pl.when("by_text").then(n).otherwise(rows))
        .with_columns(
            votes=pl.when((size > 1) | (pl.col("share") > 0.75)).then("votes").otherwise(0)
        )
        .sort("votes", "n", -size)
        .group_by(_SERIES)
        .agg(usual_size=size.last(), _dominant=(n.last() > 1) & (pl.col("share").last() >= 0.5))
    )
    return groups.join(sizes, _SERIES, nulls_equal=True, maintain_order="left")


@check("warning", "prompts")
def split_leakage(data: Dataset, _: float) -> Result:
    """A validation prompt that also appears in training. Paraphrases are not found.

    The validation score then measures memory.

    When validation samples the training set on purpose. A text shared by several tasks, such as
    an image task's template, is not reported.

    Remove these prompts from one of the two sets.
    """
    # NeMo RL logs training prompts as tokens and validation prompts as messages.
    unlike = [run.name for run in data.runs if run.format == "nemo-rl"]
    groups = data.facts.lazy().drop_nulls(["split", "prompt_key"])
    groups = groups.filter(~pl.col("run_id").is_in(unlike)).select(*_NEEDED, "n_tasks")
    present = groups.select(_SERIES).unique().collect()
    if present["split"].n_unique() < 2:
        remedy = "Audit training and validation dumps together. NeMo RL's cannot be matched."
        raise Skipped("no prompts from both splits", remedy)
    # Validation dumps in a folder of their own may belong to any run.
    both = present.filter(pl.len().over("run_id") == 2)["run_id"].implode()
    groups = groups.with_columns(scope=pl.when(pl.col("run_id").is_in(both)).then("run_id"))
    key = ["scope", "prompt_key"]
    template = (
        (pl.col("reference_key").drop_nulls().n_unique() > 1)
        | (pl.max_horizontal("n_references", "n_tasks").max() > 1)
        | (pl.col("task_id").filter(IS_TRAINING).n_unique() > 2)
    )
    trained = groups.group_by(key).agg(
        template=template,
        trained=IS_TRAINING.any(),
        train_step=pl.col("step").filter(IS_TRAINING).min(),
    )
    held_out = groups.filter(~IS_TRAINING).unique(key, keep="first", maintain_order=True)
    prompts = held_out.join(trained, key, nulls_equal=True, maintain_order="left").collect()
    leaked = prompts.filter("trained", ~pl.col("template"))
    found = evidence(
        leaked, worded("trained on from step {}", "train_step"), "prompt_key", "train_step"
    )
    return Result(len(prompts), found, "These validation prompts were also trained on.")
