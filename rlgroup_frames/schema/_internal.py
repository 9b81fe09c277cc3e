"""The tables that pass between stages and are not published. A SQL check sees them too."""

import polars as pl

from rlgroup_frames.schema._columns import (
    BOOL,
    FLOAT,
    INT,
    REQUEST,
    ROLLOUT,
    SOURCE,
    STATISTICS,
    STEP,
    TEXT,
    Table,
)
from rlgroup_frames.schema._public import PUBLIC
from rlgroup_frames.schema._time import CURVE

# The long text columns. Grouping leaves them in the store, and refers to them by row number.
TEXT_COLUMNS = ["prompt", "response", "reference", "extra", "earlier_turns", "message_spans"]

_INDEX, _TEXTS, _FLOATS = pl.UInt32(), pl.List(TEXT), pl.List(FLOAT)
_ROLLOUTS = PUBLIC["rollouts"].columns
_NARROW = {name: column for name, column in _ROLLOUTS.items() if name not in TEXT_COLUMNS}
_GROUP = {**STEP, "group_id": ROLLOUT["group_id"]}
_CALL = {
    "reported_tokens": (INT, "Generated tokens by the server's own count."),
    "key_problem": (TEXT, "What is wrong with the prompt's token IDs."),
    "faulty_key": (TEXT, "The dedup key that Agent Lightning 1.0.1 gave such a call."),
    "previous_key": (TEXT, "The `prompt_key` of the call that this one should extend."),
    "prefix_break": (INT, "The first token at which this call's prompt departs from that call."),
}
_EVENT = {
    "kind": (TEXT, "`rollout` (its description), `call`, `reward` or `other`."),
    "attempt_id": REQUEST["attempt_id"],
    "timestamp": (FLOAT, "When it happened."),
    "archived": (BOOL, "Whether its log line holds the whole attempt."),
    "input_key": (TEXT, "Hash of the rollout's input."),
    "http_status": REQUEST["http_status"],
    **_CALL,
}
_LOGGED = {
    **_NARROW,
    **_EVENT,
    "row": (INT, "Its row number, counted through all parts of the partition."),
    "as_stored": (
        BOOL,
        "Whether the stored row has exactly these values, so that its part can be "
        "published as it is.",
    ),
}
_DEDUP = {
    "seq": REQUEST["seq"],
    "kept": (BOOL, "Whether the call survives dedup."),
    "trainable": PUBLIC["triplets"].columns["trainable"],
}
_EPISODE = {
    **_NARROW,
    "attempt_id": (TEXT, "The attempt that the trainer reads."),
    "draw": (TEXT, "Separates two uses of the same input, where the log has no group id."),
    "as_stored": _LOGGED["as_stored"],
    "response_row": (INT, "The stored row that holds its response."),
    "prompt_row": (INT, "The stored row that holds its prompt."),
    "about_row": (INT, "The stored row that holds its reference and other fields."),
    "step_number": (_INDEX, "A number for its run, split and step within the partition."),
    "position": (INT, "Its position within that step."),
}
_GROUP_NUMBER = {"group_number": (_INDEX, "The index of the group's first rollout.")}
GROUPED = {
    **_EPISODE,
    **_GROUP_NUMBER,
    "grouped_by": (TEXT, "What its group was formed from."),
    "outcome": (FLOAT, "The outcome component, where the run has one."),
    "success": (FLOAT, "The outcome, or else the finite reward."),
    "solved": (
        BOOL,
        "Whether `success` reaches the threshold. Null if the threshold does not suit the "
        "reward's scale.",
    ),
}
_VERDICT = {
    "explained": (
        BOOL,
        "Whether replay reproduces the group's logged advantages. Null if that cannot be judged.",
    ),
    "cause": (TEXT, "The cause of the difference, which may be harmless."),
    "shared_with": (_TEXTS, "The groups that it shared a baseline with."),
    "max_error": (
        FLOAT,
        "The largest difference between logged and expected advantage, in an explained group.",
    ),
}
_GROUP_FIGURES = {
    **_GROUP,
    **STATISTICS,
    **{name: GROUPED[name] for name in ("grouped_by", "prompt_key", "task_id", "reference_key")},
    "data_source": _ROLLOUTS["data_source"],
    **SOURCE,
    "n_prompts": (INT, "Distinct prompts."),
    "n_tasks": (INT, "Distinct tasks."),
    "n_references": (INT, "Distinct reference answers."),
    "n_sources": (INT, "Distinct data sources."),
    "n_long": (INT, "Responses too long to repeat by chance."),
    "n_distinct_long": (INT, "Distinct responses among the long ones."),
    "n_repeats": (INT, "Rollouts logged a second time. Null without logged ids."),
    "n_failed": (INT, "Rollouts that errored or are empty, yet are scored."),
    "n_masked": (INT, "Rollouts left out of the loss."),
    "unmasked_mean": (FLOAT, "The mean reward of the rollouts in the loss."),
    "response_chars": (INT, "Characters that the policy wrote."),
    "response_tokens": (INT, "Tokens that the policy generated."),
    "n_outcomes": (INT, "Rollouts with an outcome component."),
    "outcome_min": (FLOAT, "The lowest outcome."),
    "outcome_max": (FLOAT, "The highest outcome."),
    "inverted": (BOOL, "Whether an unsolved rollout outranks a solved one."),
    "right_length": (FLOAT, "The mean length of the solved rollouts."),
    "wrong_length": (FLOAT, "The mean length of the unsolved rollouts."),
    "n_solved": (INT, "Rollouts that reach the success threshold."),
    "n_unsolved": (INT, "Scored rollouts below the success threshold."),
    "n_non_finite": (INT, "Rollouts whose reward or logged advantage is not finite."),
    "most_turns": (INT, "The most turns of any rollout."),
    "advantage_mass": (FLOAT, "The sum of absolute advantages."),
    "max_logged": (FLOAT, "The largest absolute logged advantage."),
    "max_computed": (FLOAT, "The largest absolute computed advantage."),
    **_VERDICT,
    "wrong_signs": (
        INT,
        "Rollouts of an unexplained group whose logged advantage has the wrong sign.",
    ),
    "rewards": (_FLOATS, "The rewards of an unexplained group."),
    "logged": (_FLOATS, "The logged advantages of an unexplained group."),
    "expected": (_FLOATS, "The advantages that the estimator gives that group."),
}

# What the parts of a store hold: the logs' content, before any interpretation.
STORED = {
    "rows": Table("One logged rollout, or one turn of it", _ROLLOUTS),
    "events": Table("One logged event of a rollout", _ROLLOUTS | _EVENT),
    "curves": Table("One scalar that the trainer logged", CURVE),
    "rejects": Table(
        "One unreadable line",
        PUBLIC["rejects"].columns
        | {"damaged": (BOOL, "Whether the line was a damaged record, not stray text.")},
    ),
}

INTERNAL = {
    "logged": Table("One stored row or event, without its text", _LOGGED),
    "turns": Table(
        "A row of `logged`, without the second copies",
        {
            **_LOGGED,
            **_DEDUP,
            "episode": (INT, "Its rollout's first row, where the log has a row per turn."),
        },
    ),
    "episodes": Table("One rollout, without its text", _EPISODE),
    "calls": Table(
        "One model call, without its text",
        {
            **{name: column for name, column in REQUEST.items() if name != "response"},
            **STEP,
            **_CALL,
            **_DEDUP,
            "kind": _EVENT["kind"],
            "response_chars": _ROLLOUTS["response_chars"],
            "read": (BOOL, "Whether the trainer reads its attempt."),
            "row": _LOGGED["row"],
            "last_row": (INT, "The stored row that holds its rollout's response."),
        },
    ),
    "grouped": Table("One rollout in its group, with its total reward", GROUPED),
    "replayed": Table(
        "A row of `grouped`, with its advantage and the result of replaying its group",
        {
            **GROUPED,
            "advantage": PUBLIC["advantages"].columns["advantage"],
            "expected": (FLOAT, "The advantage under the estimator that fits the log."),
            **_VERDICT,
        },
    ),
    "group_figures": Table("One group, with all that the checks need to know", _GROUP_FIGURES),
    "group_facts": Table(
        "A row of `group_figures`, with `signal`, which depends on the run's reward range",
        {**_GROUP_FIGURES, "signal": PUBLIC["groups"].columns["signal"]},
    ),
    "suspicions": Table(
        "One reason to doubt a run's passes, where no reference proves them right",
        {
            "run_id": _ROLLOUTS["run_id"],
            "data_source": (TEXT, "The data source in doubt. Null means all."),
            "pattern": (
                TEXT,
                "A pattern that the doubtful responses match. Null means all responses.",
            ),
            "kind": (TEXT, "`paid phrase`, `spreading phrase` or `validation gap`."),
        },
    ),
    "exposures": Table(
        "One prompt in one group",
        {
            **_GROUP,
            **{name: _ROLLOUTS[name] for name in ("data_source", "task_id", "prompt_key")},
            "response_chars": _GROUP_FIGURES["response_chars"],
            "response_tokens": _GROUP_FIGURES["response_tokens"],
            "n_rollouts": STATISTICS["n_rollouts"],
            "n_scored": STATISTICS["n_scored"],
            "n_solved": _GROUP_FIGURES["n_solved"],
            "threshold_fits": (
                BOOL,
                "Whether the success threshold suits the source's reward scale.",
            ),
            "reward_sum": (FLOAT, "The sum of `success`."),
            "mixed": (BOOL, "Whether `success` varies."),
        },
    ),
    "coverage": Table(
        "How many rollouts of one run and partition have a value in one column",
        {
            "run_id": STEP["run_id"],
            "name": (TEXT, "A column of `rollouts`, `repeated_rows` or `uneven_turns`."),
            "n": (INT, "The number of rollouts."),
        },
    ),
    "rescored_sources": Table(
        "What a new grader changed in one data source",
        {
            "run_id": STEP["run_id"],
            "data_source": _ROLLOUTS["data_source"],
            "n_rollouts": STATISTICS["n_rollouts"],
            "n_failed": (INT, "Rollouts on which the grader failed."),
            "n_changed": (INT, "Rollouts whose reward changed."),
            "n_sign_changes": (INT, "Rollouts whose advantage changed sign."),
            "n_to_zero": (INT, "Rollouts whose advantage became 0."),
            "n_from_zero": (INT, "Rollouts whose advantage was 0, and no longer is."),
            "groups_gained": (INT, "Groups that were flat, and are now mixed."),
            "groups_lost": (INT, "Groups that were mixed, and are now flat."),
            "old_mean": (FLOAT, "The mean old reward, over rollouts that have both rewards."),
            "new_mean": (FLOAT, "The mean new reward of the same rollouts."),
            "correlation": (FLOAT, "The correlation of old and new rewards within groups."),
            "error": (TEXT, "The grader's most common error."),
        },
    ),
    "runs": Table(
        "One run, and how it is interpreted",
        {
            "run_id": STEP["run_id"],
            "format": (TEXT, "Its log format."),
            "quirks": (_TEXTS, "The properties of that format, as in `Quirk`."),
            "files": (INT, "The number of log files."),
            "fields": (TEXT, "The fields guessed for our columns, as a JSON object."),
            "from_path": (_TEXTS, "The columns whose values come from the files' paths."),
            "has_examples": (BOOL, "Whether its prompts were found to hold example turns."),
            "suggested": (
                TEXT,
                "For each missing column, a field that may hold it, as a JSON object.",
            ),
            "components": (_TEXTS, "The reward components that its logs name."),
            "weights": (TEXT, "The weights that build its reward, as a JSON object."),
            "weights_are": (TEXT, "`declared`, `inferred` or `assumed`."),
            "outcome": (TEXT, "The component that says whether the task was solved."),
            "estimator": (TEXT, "The preset behind its computed advantages."),
            "estimator_is_known": (
                BOOL,
                "Whether the estimator is declared, or is the trainer's known default.",
            ),
            "fitted": (TEXT, "The preset that explains its logged advantages."),
            "ties": (_TEXTS, "Other presets that explain them equally well."),
            "length_cap": (TEXT, "The length limit that was declared or inferred, in words."),
            "sample_rate": (FLOAT, "The share of its groups that phrases are counted in."),
            "caveats": (TEXT, "What its logs cannot show, by grouping, as a JSON object."),
        },
    ),
    "log_files": Table(
        "One file that was found among the logs",
        {
            "source_file": SOURCE["source_file"],
            "records": (INT, "Records read from it."),
            "skipped": (TEXT, "Lines skipped on purpose, by reason, as a JSON object."),
            "passed_over": (TEXT, "Why the whole file was skipped."),
            "in_memory": (BOOL, "Whether it is a dataframe, not a file."),
        },
    ),
    "repeated_steps": Table(
        "One step that only logs the previous batch again",
        {**STEP, "n_rollouts": STATISTICS["n_rollouts"]},
    ),
    "reported": Table(
        "One mean in the trainer's own summary of a run",
        {
            "run_id": STEP["run_id"],
            "step": (INT, "Its step. Null for a mean over the whole run."),
            "name": (TEXT, "`reward`, `truncated` or `components.NAME`."),
            "value": (FLOAT, "The mean."),
            "per_step": (
                BOOL,
                "Whether the mean covers only that step, not all steps since the previous mean.",
            ),
            "source_file": (TEXT, "The summary file."),
        },
    ),
}
