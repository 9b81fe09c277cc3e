"""Checks on tokens, masks and the weights that sampled them."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import (
    IS_UNMASKED,
    aggregate,
    count_rows,
    describe,
    list_evidence,
    select_having,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._tables.runs import count_with_value, has_quirk
from rlgroup_frames._transforms.frames import IS_TRAINING
from rlgroup_frames._words import pluralize
from rlgroup_frames.schema._quirks import Quirk


@check("error", "rollouts", needs={"grouped": ["prompt_loss_tokens"]}, per_partition=True)
def loss_on_prompt(t: Tables, _: float) -> Evidence:
    """The loss mask covers tokens of the prompt, such as assistant turns in the conversation's
    history.

    The policy is rewarded and penalized for text that it did not sample.

    It is almost never harmless.

    Mask everything before the prompt's recorded length. NeMo RL does this from version 0.7.0.
    """
    rows, covered = select_having(t, "prompt_loss_tokens"), pl.col("prompt_loss_tokens")
    detail = describe("{} prompt tokens are in the loss", covered)
    return Evidence(
        count_rows(rows), list_evidence(rows.filter(covered > 0, IS_UNMASKED), detail, covered)
    )


@loss_on_prompt.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    tokens = pluralize(int(found["prompt_loss_tokens"].sum()), "token")
    return Wording(f"The loss covers {tokens} of the prompt, which the policy did not sample.")


@check(
    "info",
    "rollouts",
    needs={"rollouts": ["double_start"]},
    message="In {count}, the prompt seems to have its start token twice.",
)
def double_start_token(t: Tables, _: float) -> Evidence:
    """Most prompts of a data source begin with the same token twice.

    If both the chat template and the tokenizer add the start token, the model is trained on input
    that it never sees in use.

    The repeated token may be ordinary text. The log does not say which token is the start token, so
    this is only info.

    Tokenize templated text with `add_special_tokens=False`.
    """
    total, twice = count_with_value(t, "double_start"), pl.col("double_start")
    if not aggregate(t["rollouts"], twice.any()):
        return Evidence(total)
    rows = t["rollouts"].filter(twice, (twice.mean() > 0.5).over("run_id", "data_source"))
    return Evidence(total, list_evidence(rows, pl.lit("the first two token IDs are equal")))


@check(
    "warning",
    "rollouts",
    needs={"rollouts": ["policy_version"]},
    threshold=(8, "the most steps by which the sampling weights may lag"),
)
def stale_rollouts(t: Tables, threshold: float) -> Evidence:
    """Some training rollouts were sampled with weights from many steps earlier. If policy versions
    are not step numbers, the lag is counted from the step at which a newer version first appears.

    The further the policy has moved since, the more biased the update is, and the more of it is
    clipped.

    This is fine if the lag is intended and importance weights correct for it.

    Limit the lag in the trainer, and check that the sampler receives new weights.
    """
    version, step = pl.col("policy_version"), pl.col("step")
    rows = t["rollouts"].drop_nulls(["policy_version", "step"]).filter(IS_TRAINING, IS_UNMASKED)
    counts = rows.group_by("run_id", "step", "policy_version").len().collect()
    fixed = has_quirk(t, Quirk.FIXED_POLICY_VERSION) & (version.n_unique().over("run_id") == 1)
    if (counts := counts.filter(~fixed)).is_empty():
        raise Skipped("no policy versions", "Log `policy_version` and `step` for training rows.")
    replaced = (
        counts.group_by("run_id", "policy_version")
        .agg(step.min())
        .sort("policy_version")
        .select("run_id", version, replaced=step.cum_min(reverse=True).shift(-1).over("run_id"))
    )
    versions, steps = version.max() - version.min(), step.max() - step.min()
    in_steps = (version <= step + 1).all() & ((2 * versions >= steps) | (versions == 0))
    lag = (
        pl.when(in_steps.over("run_id"))
        .then(step - version)
        .otherwise(step - pl.col("replaced") + 1)
    )
    lags = counts.join(replaced, ["run_id", "policy_version"]).with_columns(lag=lag)
    old, total = lags.filter(pl.col("lag") > threshold), int(counts["len"].sum())
    if old.is_empty():
        return Evidence(total)
    stale = rows.join(old.lazy(), ["run_id", "step", "policy_version"], maintain_order="left")
    detail = describe("version {} is {} steps old", version, "lag")
    return Evidence(total, list_evidence(stale, detail, version, "lag"))


@stale_rollouts.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    return Wording(
        f"{pluralize(len(found), 'training rollout')} came from stale weights, up to "
        f"{found['lag'].max()!s} steps old."
    )
