"""The tables that an audit publishes."""

import polars as pl

from rlgroup_frames.schema._columns import (
    BOOL,
    DATA_SOURCE,
    FLOAT,
    INT,
    REQUEST,
    REWARD,
    ROLLOUT,
    SOURCE,
    STATISTICS,
    STEP,
    TEXT,
    Table,
)

_BEHAVIOR = {
    "run_id": STEP["run_id"],
    "data_source": (TEXT, "The dataset or environment. Null in a row that covers all of them."),
    "name": (
        TEXT,
        "The behavior's name. For a phrase, its text, with each number replaced by N.",
    ),
    "kind": (
        TEXT,
        "`phrase` (found by search), `trait` (built in), `pattern` (your regular "
        "expression) or `own` (any other behavior of yours).",
    ),
}

PUBLIC = {
    "rollouts": Table(
        "One sampled response or episode",
        {
            **ROLLOUT,
            "task_id": (TEXT, "The dataset item, where the log names it."),
            "prompt_key": (TEXT, "Hash of the prompt's tokens, or else of its text."),
            "prompt": (TEXT, "The prompt. Several messages appear under `[role]` lines."),
            "response": (
                TEXT,
                "Everything after the prompt. Only the last turn, if the log has a row or an "
                "event per turn.",
            ),
            **REWARD,
            "status": (TEXT, "`ok`, `error`, or null where the log does not say."),
            "finish_reason": (TEXT, "Why generation stopped. `length` means truncated."),
            **SOURCE,
            "logged_group_id": (
                TEXT,
                "The group id in the log, even if `--group-by` uses something else.",
            ),
            **DATA_SOURCE,
            "reference": (TEXT, "The reference answer."),
            "reference_key": (TEXT, "Hash of the reference answer."),
            "reference_is_json": (
                BOOL,
                "Whether the reference was logged as a number, list or object, not as text.",
            ),
            "response_key": (TEXT, "Hash of the response."),
            "response_chars": (INT, "Characters that the policy wrote."),
            "prompt_tokens": (INT, "Length of the prompt in tokens."),
            "response_tokens": (INT, "Generated tokens."),
            "turn": (INT, "The turn that holds the reward, where the log has a row per turn."),
            "n_turns": (
                INT,
                "The number of the policy's turns. For Agent Lightning, of trainable calls.",
            ),
            "policy_version": (
                INT,
                "The version of the weights that sampled it. The oldest, if there were several.",
            ),
            "logprob_error": (FLOAT, "Mean of exp(abs(trainer − sampler log-probability))."),
            "logprob_shift": (FLOAT, "Mean of trainer − sampler log-probability."),
            "prompt_loss_tokens": (INT, "Prompt tokens that count in the loss."),
            "foreign_loss_tokens": (
                INT,
                "Tokens from a tool or the environment that count in the loss.",
            ),
            "failure": (
                TEXT,
                "The name of a logged metric that says the harness failed, such as `env_error`.",
            ),
            "logged_split": (TEXT, "The split as the log names it, such as `test` or `holdout`."),
            "masked": (BOOL, "Whether the trainer left the rollout out of the loss."),
            "double_start": (
                BOOL,
                "Whether the first two token IDs are equal, as with a doubled start token.",
            ),
            "prediction_found": (
                BOOL,
                "Whether the number that the grader logged as `pred` appears in the response.",
            ),
            "components": (TEXT, "Reward components and the grader's metrics, as a JSON object."),
            "extra": (TEXT, "Every other field, as a JSON object."),
            "earlier_turns": (
                TEXT,
                "The turns between the prompt and `response`, if the log has a row or an event "
                "per turn.",
            ),
            "message_spans": (
                TEXT,
                "Each message's role, column, start and length, as a JSON list. `messages` is "
                "built from this.",
            ),
        },
    ),
    "messages": Table(
        "One message of a rollout or of its prompt",
        {
            **ROLLOUT,
            "position": (INT, "The message's position in the conversation, from 0."),
            "role": (
                TEXT,
                "`assistant` for the policy. Otherwise `system`, `user`, `tool` or the logged "
                "role.",
            ),
            "in_prompt": (BOOL, "Whether it is part of the prompt, as a few-shot example is."),
            "chars": (INT, "Its length in characters."),
            **SOURCE,
            "text": (TEXT, "Its text. Not in the Parquet file, since `rollouts` holds the text."),
        },
    ),
    "requests": Table("One model call", REQUEST),
    "triplets": Table(
        "One model call that remains after repeated calls are dropped",
        {**REQUEST, "trainable": (BOOL, "False for a failed call or one without tokens.")},
    ),
    "rejects": Table(
        "One unreadable line",
        {
            **SOURCE,
            "reason": (TEXT, "Why it could not be read."),
            "text": (TEXT, "Its first 1,000 bytes."),
        },
    ),
    "groups": Table(
        "One group",
        {
            **STEP,
            "group_id": ROLLOUT["group_id"],
            **STATISTICS,
            "signal": (
                TEXT,
                "`mixed` if the rewards differ. A flat group is `all_min` or `all_max` at an end "
                "of the reward range, and `constant` inside it. `singleton` has one scored "
                "rollout, and `unscored` none.",
            ),
        },
    ),
    "advantages": Table(
        "One rollout",
        {
            **ROLLOUT,
            **REWARD,
            "advantage": (FLOAT, "The advantage under `estimator`."),
            "estimator": (
                TEXT,
                "The estimator that you declared, or else the one that reproduces the logged "
                "advantages, or else the trainer's default.",
            ),
            "origin": (
                TEXT,
                "`replayed` if the log has an advantage to compare with, otherwise `recomputed`.",
            ),
            **SOURCE,
        },
    ),
    "answers": Table(
        "One rollout's final answer. A run without text has no rows",
        {
            **ROLLOUT,
            **DATA_SOURCE,
            "form": (
                TEXT,
                "The answer format of this data source, such as `boxed`. Null if none was found.",
            ),
            "answer": (
                TEXT,
                "The answer as written. Null if the response has none in that format.",
            ),
            "matches_reference": (
                BOOL,
                "Whether the answer equals the reference. Null if that cannot be judged.",
            ),
            "mismatch": (
                TEXT,
                "Why it does not: `another number`, `another choice`, `empty` or `several "
                "candidates`.",
            ),
            "right_in_another_form": (
                BOOL,
                "Whether the response ends with the right answer, but not in the format or "
                "spelling that the grader requires.",
            ),
            "reward": REWARD["reward"],
            "outcome": (
                FLOAT,
                "The outcome component, or else the reward. Null if the rollout was cut off, "
                "failed or was masked.",
            ),
            "grade": (
                TEXT,
                "The grader's decision, inferred from the outcome: `accepted`, `rejected`, or "
                "null if unclear.",
            ),
            "worth": (FLOAT, "How much more reward an accepted answer gets than a rejected one."),
            "task": (TEXT, "`task_id`, or else `prompt_key`."),
            "answer_key": (
                TEXT,
                "The answer in a normalized spelling, so that equal answers have the same key.",
            ),
            "reference_key": (TEXT, "Hash of the reference answer."),
            "response_key": (TEXT, "Hash of the response."),
            "n_turns": (INT, "The number of the policy's turns."),
            **SOURCE,
        },
    ),
    "behaviors": Table(
        "One behavior in a run's training: a phrase, a built-in behavior or one of your own",
        {
            **_BEHAVIOR,
            "rank": (
                INT,
                "Its importance within the run and data source. 1 is the most important.",
            ),
            "share_start": (
                FLOAT,
                "The share of responses that show it, in the first twelfth of the steps.",
            ),
            "share_end": (FLOAT, "That share in the last twelfth of the steps."),
            "onset_step": (
                INT,
                "The step at which the share began to change. Null if it did not change.",
            ),
            "push": (
                FLOAT,
                "How strongly the advantages favor it: `behavior_steps.push`, summed over steps.",
            ),
            "z": (FLOAT, "`push` as a z-score. Beyond ±3 it is rarely chance."),
            "effect": (
                FLOAT,
                "The reward of rollouts that show it, minus that of siblings that do not.",
            ),
            "unearned_z": (
                FLOAT,
                "A z-score for whether it raises the outcome among equally right siblings, with "
                "length held fixed.",
            ),
            "unearned_effect": (FLOAT, "How much it raises the outcome among those siblings."),
            "is_suspect": (
                BOOL,
                "Whether it is a phrase that was rare at first, and is rewarded among equally "
                "right siblings.",
            ),
            "n_rollouts": (INT, "The number of rollouts in which it was measured."),
            "pattern": (TEXT, "The regular expression that finds it, for a phrase or pattern."),
            "example_step": (INT, "The step of an example rollout that shows it."),
            "example_split": (TEXT, "The example's split."),
            "example_group": (TEXT, "The example's `group_id`."),
            "example_rollout": (TEXT, "The example's `rollout_id`."),
            "example_sibling": (TEXT, "The `rollout_id` of a sibling that does not show it."),
            "is_mean": (
                BOOL,
                "Whether it is a number, such as length. If so, `share_start` and `share_end` are "
                "means.",
            ),
        },
    ),
    "behavior_steps": Table(
        "One behavior in one step",
        {
            **_BEHAVIOR,
            "step": STEP["step"],
            "n_rollouts": (INT, "The number of rollouts in which it was measured."),
            "share": (
                FLOAT,
                "The share of rollouts that show it. For a number, such as `length`, the mean.",
            ),
            "push": (
                FLOAT,
                "How strongly the advantages favor it: the sum over rollouts of advantage × "
                "(value − the group's mean value).",
            ),
            "z": (FLOAT, "`push` as a z-score. Beyond ±3 it is rarely chance."),
        },
    ),
    "rescored": Table(
        "One rollout under a new grader, in a store that `rescore` wrote",
        {
            **ROLLOUT,
            **DATA_SOURCE,
            "reward": (FLOAT, "The new reward. Null if the grader failed."),
            "old_reward": (FLOAT, "The reward before rescoring."),
            "advantage": (FLOAT, "The advantage from the new rewards, under the run's estimator."),
            "old_advantage": (FLOAT, "The advantage from the old rewards."),
            "error": (TEXT, "Why the grader failed."),
            **SOURCE,
        },
    ),
    "steps": Table(
        "One step of one run and split",
        {
            **STEP,
            "n_groups": (INT, "The number of groups."),
            **STATISTICS,
            **{
                f"n_{signal}": (INT, f"Groups whose signal is `{signal}`.")
                for signal in ("mixed", "all_min", "all_max", "constant", "singleton", "unscored")
            },
            "flat_share": (FLOAT, "The share of groups that are flat."),
            "right_share": (
                FLOAT,
                "The share of right answers, in any format. Null if too many answers cannot be "
                "judged.",
            ),
        },
    ),
    "prompts": Table(
        "One prompt, across steps and runs",
        {
            "split": STEP["split"],
            **DATA_SOURCE,
            "task_id": (TEXT, "The dataset item, where the log names it."),
            "prompt_key": (TEXT, "Hash of the prompt. Set only where there is no `task_id`."),
            "n_runs": (INT, "Runs that used the prompt."),
            "n_exposures": (INT, "Groups that were sampled for it."),
            "n_mixed": (INT, "Groups whose rewards differ."),
            "n_rollouts": STATISTICS["n_rollouts"],
            "n_scored": STATISTICS["n_scored"],
            "first_step": (INT, "The first step that used it."),
            "last_step": (INT, "The last step that used it."),
            "reward_mean": (FLOAT, "The mean outcome: the outcome component, or else the reward."),
            "pass_rate": (
                FLOAT,
                "The share of rollouts that reach the success threshold. Null if the threshold "
                "does not suit the reward's scale.",
            ),
            "steps": (pl.List(INT), "The step of each of its groups."),
            "pass_rates": (
                pl.List(FLOAT),
                "The pass rate of each of its groups, in the same order.",
            ),
            "response_chars": (INT, "Characters generated for it."),
            "response_tokens": (INT, "Tokens generated for it."),
            "trend": (
                TEXT,
                "`never_solved`, `always_solved` or `unscored`. Otherwise `learning`, "
                "`regressing` or `steady`, from comparing its later groups with its earlier ones.",
            ),
        },
    ),
    "components": Table(
        "One reward component of one rollout",
        {
            **ROLLOUT,
            **DATA_SOURCE,
            "name": (TEXT, "The name of the component or the grader's metric, as logged."),
            "value": (FLOAT, "Its value. A component that is missing or NaN has no row."),
            **SOURCE,
        },
    ),
}
