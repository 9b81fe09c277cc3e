"""Checks on which rollouts form a group."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import aggregate, describe, list_evidence
from rlgroup_frames._checks.regrouping import REWORDED, advise_regrouping, find_better_grouping
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._tables.runs import has_quirk
from rlgroup_frames._transforms.frames import IS_TRAINING, SPLIT_KEY
from rlgroup_frames._words import pluralize
from rlgroup_frames.schema._quirks import Quirk

_TASK_COUNTS = {
    "n_tasks": "tasks",
    "n_references": "reference answers",
    "n_sources": "data sources",
}
_KINDS = _TASK_COUNTS | {"n_prompts": "prompts"}


@check(
    "error", "groups", needs={"rollouts": ["prompt_key|task_id|reference_key"], "group_facts": []}
)
def mixed_prompt_group(t: Tables, _: float) -> Evidence:
    """The rollouts of one group have different tasks, references, data sources or prompts.

    The baseline mixes easy and hard problems, so a rollout gets a positive advantage just for
    having the easy one.

    Prompts that only reword one task, as with a simulated user, are fine and are not reported. If
    the audit formed the groups because the log has none, only the audit's numbers are affected, and
    the finding is a warning.

    Regroup with --group-by. If the trainer used these groups, fix how it assigns group ids.
    """
    groups, prompts, size = t["group_facts"], pl.col("n_prompts"), pl.col("n_rollouts")
    other = pl.any_horizontal(pl.col(name) > 1 for name in _TASK_COUNTS)
    total, any_suspect = groups.select(pl.len(), (other | (prompts > 1)).any()).collect().row(0)
    if not any_suspect:
        return Evidence(total)
    mostly = (prompts.sum() > REWORDED * size.sum()) & ((prompts > 1).mean() > 0.5)
    reworded = (
        (pl.col("grouped_by") == "input")
        | ((pl.col("n_tasks") == 1) & (prompts > REWORDED * size) & (size > 2))
        # A simulated user may have only a few opening lines, so that some prompts repeat.
        | (mostly | ((pl.col("n_tasks") == 1) & (prompts > 1)).mean().gt(0.9)).over(
            *SPLIT_KEY, "data_source"
        )
    )
    suspects = groups.with_columns(sure=other | ~reworded).filter(other | (prompts > 1)).collect()
    runs = [_find_mixed(t, own) for own in suspects.partition_by("run_id")]
    mixed = pl.concat(runs) if runs else suspects
    if mixed.is_empty():
        note = (
            f"In {pluralize(len(suspects), 'group')} the prompts differ, but only reword one task."
        )
        return Evidence(total, note=note)
    kinds = (pl.when(pl.col(n) > 1).then(describe(f"{{}} {kind}", n)) for n, kind in _KINDS.items())
    detail = describe(
        "{} rollouts have {}", size, pl.concat_str(kinds, separator=", ", ignore_nulls=True)
    )
    return Evidence(
        total, list_evidence(mixed, detail, "n_rollouts", *_KINDS, "grouped_by", "better_grouping")
    )


def _find_mixed(t: Tables, suspects: pl.DataFrame) -> pl.DataFrame:
    """One run's groups that mix prompts. Rewordings count only if a better grouping exists."""
    mixed = suspects.filter("sure")
    better = find_better_grouping(t, mixed if len(mixed) else suspects, one_text=mixed.is_empty())
    rows = suspects if better and mixed.is_empty() else mixed
    return rows.with_columns(better_grouping=pl.lit(better, pl.String))


@mixed_prompt_group.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    action, groups = advise_regrouping(t, found), pluralize(len(found), "group")
    trainers_own = (pl.col("grouped_by") == "logged id") | has_quirk(t, Quirk.GROUPS_LIKE_US)
    if t.settings.group_by == "auto" and aggregate(found, trainers_own.any()):
        return Wording(f"The logged grouping mixes different problems in {groups}.", action=action)
    if not action and (found["grouped_by"] == "prompt").all():
        action = (
            "Several tasks have the same prompt text. Log a group id, and name it with --group-by."
        )
    return Wording(
        f"Grouping by {found['grouped_by'][0]} mixes different problems in {groups}.",
        "warning",
        action,
    )


@check(
    "warning",
    "prompts",
    needs={"group_facts": []},
    message="Training included {count} that validation also uses.",
)
def split_leakage(t: Tables, _: float) -> Evidence:
    """A validation prompt is also used in training. Paraphrases are not detected.

    The validation score then measures memorization.

    This is fine if validation samples the training set on purpose. A text that several tasks share,
    such as the template of an image task, is not reported.

    Remove these prompts from one of the two sets.
    """
    groups = t["group_facts"].drop_nulls(["split", "prompt_key"])
    groups = groups.filter(~has_quirk(t, Quirk.SPLITS_KEYED_APART))
    present = groups.select(SPLIT_KEY).unique().collect()
    if present["split"].n_unique() < 2:
        remedy = "Audit training and validation logs together. This does not work for NeMo RL."
        raise Skipped("no training and validation prompts to compare", remedy)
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
    detail = describe("trained on from step {}", "train_step")
    return Evidence(len(prompts), list_evidence(leaked, detail, "prompt_key", "train_step"))
