"""Checks on the model calls of agent rollouts."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Wording, check
from rlgroup_frames._checks.needs import require
from rlgroup_frames._checks.queries import count_rows, describe, list_evidence, skip_if_empty
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._tables.runs import count_with_value, has_quirk
from rlgroup_frames._transforms.frames import PLACE, STEP_KEY
from rlgroup_frames._transforms.triplets import ATTEMPT_KEY
from rlgroup_frames._words import pluralize
from rlgroup_frames.schema._quirks import Quirk

_ANSWERED = pl.col("status").ne_missing("error")
# Up to 1.0.1, Agent Lightning deduplicated calls by this key, and kept only the last of each.
_OLD_KEY = pl.coalesce("prompt_key", "faulty_key")
_LOST_BEFORE_FIX = (
    pl.col("kept")
    & _OLD_KEY.is_not_null()
    & (pl.col("seq") < pl.col("seq").max().over(*ATTEMPT_KEY, _OLD_KEY))
)
_NEEDS_CALLS = {"calls": ["kind"]}


@check("warning", "calls", needs=_NEEDS_CALLS, per_partition=True)
def invalid_token_ids(t: Tables, _: float) -> Evidence:
    """A model call succeeded, but its prompt token IDs are missing, empty or not a list of
    integers.

    Up to version 1.0.1, Agent Lightning treated such calls as duplicates and kept only the last.
    Later versions keep them all, and train on them with an empty prompt.

    This is fine if the calls went to a hosted model that is not being trained.

    Have the model server return token IDs, and use Agent Lightning 1.0.2 or later.
    """
    calls, invalid = t["calls"].drop_nulls("kind"), pl.col("key_problem").is_not_null()
    affected = calls.filter(invalid.any().over(ATTEMPT_KEY)).with_columns(
        lost_before_fix=_LOST_BEFORE_FIX
    )
    detail = describe("call {}, prompt_token_ids: {}", "seq", "key_problem")
    found = affected.filter(invalid, _ANSWERED)
    return Evidence(
        count_rows(calls), list_evidence(found, detail, "key_problem", "lost_before_fix")
    )


@invalid_token_ids.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    gone = t["calls"].filter(_LOST_BEFORE_FIX).select("trainable").collect()
    return Wording(
        f"The prompt's token IDs are invalid in {pluralize(len(found), 'model call')}. This audit "
        "keeps them all. The faulty dedup of Agent Lightning 1.0.1 would have lost "
        f"{pluralize(len(gone), 'call')}, {gone['trainable'].sum():,} of them trainable."
    )


@check(
    "warning",
    "calls",
    needs=_NEEDS_CALLS,
    per_partition=True,
    message="Dedup dropped {count} in favor of a retry that failed or is empty.",
)
def evicted_call(t: Tables, _: float) -> Evidence:
    """Deduplication dropped a good model call in favor of a later call with the same prompt, which
    failed or is empty.

    Deduplication keeps the last call even if it failed. The trainer then drops that call too, so
    the turn is never trained on.

    This is fine if the agent discarded the first answer.

    Drop failed calls before deduplicating.
    """
    calls, same = t["calls"].drop_nulls("kind"), [*ATTEMPT_KEY, "prompt_key"]
    failures = calls.filter("kept", ~pl.col("trainable")).select(*same, evicted_by="seq")
    good = calls.filter("trainable", ~pl.col("kept")).unique(same, keep="last", maintain_order=True)
    evicted = good.join(failures, same, maintain_order="left")
    detail = describe("call {} was replaced by call {}", "seq", "evicted_by")
    return Evidence(count_rows(calls), list_evidence(evicted, detail, "evicted_by"))


@check("warning", "calls", needs={"calls": ["kind", "previous_key"]})
def prefix_break(t: Tables, _: float) -> Evidence:
    """A model call's prompt does not start with the previous call's prompt and response. The
    evidence gives the first token that differs.

    The trainer cannot merge the turns into one sequence. The rollout costs more to train on, and
    the policy is trained on a history that it did not sample.

    This is expected if the agent compacts its context, uses sub-agents or strips its reasoning.

    Append the sampled token IDs to the history, and do not tokenize its text again.
    """
    calls = t["calls"].filter("kept", "read").drop_nulls("previous_key")
    broken = calls.drop_nulls("prefix_break").rename({"prefix_break": "first_difference"})
    detail = describe("call {} differs from the history at token {}", "seq", "first_difference")
    found = Evidence(count_rows(calls), list_evidence(broken, detail, "first_difference"))
    turns = t["calls"].filter("kept", "read", "trainable").drop_nulls(["kind", "prompt_key"])
    is_later = pl.col("seq") > pl.col("seq").min().over(ATTEMPT_KEY)
    if count_rows(turns.filter(is_later, pl.col("previous_key").is_null())):
        lack = "calls whose previous call is in another file, or over 16 MiB earlier"
        return skip_if_empty(found, lack, "the other calls")
    return found


@prefix_break.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    rollouts = pluralize(found.select(ATTEMPT_KEY).n_unique(), "rollout")
    return Wording(f"In {rollouts}, a call's prompt does not continue the previous call.")


@check(
    "warning",
    "rollouts",
    needs={"calls": [], "rollouts": []},
    message="In {count}, the trace lacks some or all of what the policy wrote.",
)
def lost_tokens(t: Tables, _: float) -> Evidence:
    """A rollout has a reward but no call that can be trained on. Or a call has a different number
    of response token IDs than the server reported.

    Tracing lost what the policy wrote. The reward shows in the curves, but the trainer learns from
    only part of the response, or from none of it.

    This is expected if a hosted model, which returns no token IDs, does part of the work.

    Send every call through the proxy, and have the server return token IDs.
    """
    traced = has_quirk(t, Quirk.LOGS_EVENTS)
    if not (total := count_with_value(t, "source_line", traced)):
        require(t, _NEEDS_CALLS)
    ours, theirs = pl.col("response_tokens"), pl.col("reported_tokens")
    names = [*STEP_KEY, "rollout_id", *PLACE]
    miscounted = (
        t["calls"]
        .filter("kept", "read", _ANSWERED, ours != theirs)
        .select(
            *names,
            detail=describe(
                "call {} has {} token IDs, but the server counted {}", "seq", ours, theirs
            ),
        )
    )
    untraced = (
        t["rollouts"]
        .filter(traced, pl.col("n_turns") == 0, pl.col("reward").is_not_null(), _ANSWERED)
        .select(*names, detail=pl.lit("rewarded, but no call can be trained on"))
    )
    rows = pl.concat([miscounted, untraced])
    return Evidence(total, rows.unique(["run_id", "rollout_id"], keep="first", maintain_order=True))
