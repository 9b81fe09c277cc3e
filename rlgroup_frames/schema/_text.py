"""The internal tables about what the policy writes."""

import polars as pl

from rlgroup_frames.schema._columns import (
    ANY_FIELDS,
    BOOL,
    FLOAT,
    INT,
    ROLLOUT,
    SOURCE,
    STATISTICS,
    STEP,
    TEXT,
    Table,
)
from rlgroup_frames.schema._conversation import SAMPLED
from rlgroup_frames.schema._internal import GROUPED
from rlgroup_frames.schema._public import PUBLIC

_ANSWERS = PUBLIC["answers"].columns
_ROLLOUT = {**ROLLOUT, "data_source": _ANSWERS["data_source"], **SOURCE}
_MARKS = {
    "advantage": PUBLIC["advantages"].columns["advantage"],
    "cut_off": (BOOL, "Whether it hit the length limit, by its finish reason or its length."),
    "is_loop": (BOOL, "Whether it repeats itself."),
    "is_gibberish": (BOOL, "Whether it ends in a jumble of scripts and symbols."),
    "ending": (TEXT, "The last characters of a looping or gibberish response."),
    "other_script": (TEXT, "A script that it uses and its prompt does not."),
    "after_answer": (
        TEXT,
        "The start of the text after its answer, unless that is a closing remark.",
    ),
}
_HELD_FIXED = {
    "clean_outcome": _ANSWERS["outcome"],
    "rightness": (INT, "1 without an answer, 2 if wrong, 3 if right, and null if unknown."),
}
_CALLS = {
    "tools": (pl.List(TEXT), "The tools that it called. These columns are null without calls."),
    "n_calls": (INT, "The number of tool calls."),
    "n_errors": (INT, "Calls whose result is an error."),
    "n_repeated": (INT, "Calls that repeat an earlier call."),
    "last_call": (INT, "The turn of the last call."),
}
_SUMS = {
    **STEP,
    "data_source": _ANSWERS["data_source"],
    "kind": PUBLIC["behaviors"].columns["kind"],
    "name": PUBLIC["behaviors"].columns["name"],
    "pattern": PUBLIC["behaviors"].columns["pattern"],
    "is_mean": PUBLIC["behaviors"].columns["is_mean"],
    "n_tests": (INT, "The number of hypotheses that the phrase search tested."),
    "in_prompts": (BOOL, "Whether most prompts have the phrase too."),
    "span": (FLOAT, "The range of the data source's outcomes."),
    "n": (INT, "Rollouts in which it was measured."),
    "total": (FLOAT, "Rollouts that show it. For a number, its sum."),
    "mass": (FLOAT, "The sum of absolute advantages."),
    "push": PUBLIC["behavior_steps"].columns["push"],
    "push_squares": (FLOAT, "The sum of each group's squared `push`."),
    "gain": (FLOAT, "`push`, with rewards in place of advantages."),
    "spread": (FLOAT, "The measure's sum of squares within groups."),
    "unearned": (
        FLOAT,
        "`push` for the outcome, among equally right siblings with length held fixed.",
    ),
    "unearned_if_wrong": (FLOAT, "The part of `unearned` that comes from wrong answers."),
    "unearned_squares": (FLOAT, "The sum of each group's squared `unearned`."),
    "unearned_variance": (FLOAT, "The variance of `unearned` if outcomes were shuffled."),
    "unearned_spread": (FLOAT, "The measure's sum of squares among equally right siblings."),
    "example_strength": (FLOAT, "How clearly the example shows that it is rewarded or penalized."),
    "example_group": PUBLIC["behaviors"].columns["example_group"],
    "example_rollout": PUBLIC["behaviors"].columns["example_rollout"],
    "example_sibling": PUBLIC["behaviors"].columns["example_sibling"],
}

ABOUT_TEXT = {
    "readings": Table(
        "One rollout, and what was read from its text",
        {
            **GROUPED,
            **{
                name: _ANSWERS[name]
                for name in ("form", "answer", "answer_key", "matches_reference")
            },
            "mismatch": _ANSWERS["mismatch"],
            "right_in_another_form": _ANSWERS["right_in_another_form"],
            **_MARKS,
            **_HELD_FIXED,
            **_CALLS,
            "had_idle_turn": (BOOL, "Whether a turn before its last had no call and no answer."),
            "wants_a_number": (BOOL, "Whether its reference is a whole number."),
            "run_has_calls": (BOOL, "Whether its run has tool calls."),
            "measures": (
                ANY_FIELDS,
                "Its value for each measure that is computed on all rollouts.",
            ),
            "quotes": (ANY_FIELDS, "Its quote for each measure that appears in `cases`."),
            "draw": (
                FLOAT,
                "Its group's random number, from 0 to 1. A sample keeps the groups with the "
                "lowest.",
            ),
            "conversation": (
                pl.List(pl.Struct({name: dtype for name, (dtype, _) in SAMPLED.items()})),
                "Its text columns of `examined`, as a list of one. Null outside the sample.",
            ),
            "opening": (TEXT, "Its first words, if its step is in the sample of steps."),
        },
    ),
    "answer_steps": Table(
        "The answers of one data source in one step",
        {
            **STEP,
            "data_source": _ANSWERS["data_source"],
            "form": _ANSWERS["form"],
            "n_rollouts": STATISTICS["n_rollouts"],
            "n_judged": (INT, "Rollouts with a reference and a known answer format."),
            "n_right": (INT, "Rollouts whose answer matches the reference."),
            "n_known": (
                INT,
                "Rollouts known to be right or wrong. 0 if too few are known to give a share.",
            ),
            "n_known_right": (INT, "The right ones among `n_known`, in any format."),
            "n_graded": (INT, "Those of `n_judged` that the grader clearly accepted or rejected."),
            "n_agreeing": (INT, "Those of `n_judged` whose grade agrees with the reference."),
            "n_accepted": (INT, "Those of `n_judged` that the grader accepted."),
        },
    ),
    "sample": Table(
        "One rollout of the groups that phrases are counted in",
        {
            **_ROLLOUT,
            **{name: GROUPED[name] for name in ("reward", "response_chars", "response_tokens")},
            "advantage": _MARKS["advantage"],
            "matches_reference": _ANSWERS["matches_reference"],
            **_HELD_FIXED,
            "words": (
                TEXT,
                "What the policy wrote. A very long response is cut to its start and end.",
            ),
            "prompt": (TEXT, "The start of the prompt. Set only on the group's first rollout."),
        },
    ),
    "group_texts": Table(
        "One sampled group, with its responses compared",
        {
            **{name: column for name, column in _ROLLOUT.items() if name != "rollout_id"},
            "group_number": GROUPED["group_number"],
            "similarity": (FLOAT, "The share of word pairs that long siblings have in common."),
            "is_mismatched": (BOOL, "Whether most responses answer another prompt of the step."),
            "answers_group": (TEXT, "The group of that prompt."),
        },
    ),
    "turn_counts": Table(
        "The rollouts with one number of turns, in one data source and step",
        {
            **STEP,
            "data_source": _ANSWERS["data_source"],
            "n_turns": GROUPED["n_turns"],
            "n": STATISTICS["n_rollouts"],
            "n_scored": STATISTICS["n_scored"],
            "total": (FLOAT, "The sum of their rewards."),
            "lowest": STATISTICS["reward_min"],
        },
    ),
    "cases": Table(
        "One rollout that shows one harmful measure",
        {
            **_ROLLOUT,
            "name": (TEXT, "The measure."),
            "quote": (TEXT, "The text that shows it."),
            **{name: _MARKS[name] for name in ("advantage", "cut_off", "is_gibberish")},
            **{name: GROUPED[name] for name in ("finish_reason", "response_tokens")},
        },
    ),
    "sums": Table(
        "One measure in one data source and step, as sums that can be pooled",
        {
            **_SUMS,
            "kind": (TEXT, "`trait`, `pattern`, `own`, `tool`, `component`, `answer` or `group`."),
            "metric": (TEXT, "Its name in `series`. Null if it is not tracked there."),
            "form": _ANSWERS["form"],
            **SOURCE,
            "n_rollouts": STATISTICS["n_rollouts"],
            "low": (FLOAT, "The lowest value."),
            "high": (FLOAT, "The highest value."),
            "n_groups": (INT, "Groups that have a value."),
            "group_total": (FLOAT, "The sum of their means."),
            "group_squares": (FLOAT, "The sum of those means' squares."),
            "own_squares": (FLOAT, "A component's sum of squares, in groups whose outcome varies."),
            "reward_squares": (FLOAT, "The total reward's sum of squares in those groups."),
            "products": (FLOAT, "The sum of component × total reward in those groups."),
        },
    ),
    "phrase_sums": Table("One phrase in one data source and step, within the sample", _SUMS),
    "behavior_sums": Table(
        "A row of `behaviors` in one step, also pooled over all data sources", _SUMS
    ),
}
_READINGS = ABOUT_TEXT["readings"].columns
ABOUT_TEXT["examined"] = Table(
    "One rollout of the sample that is searched for leads",
    {name: _READINGS[name] for name in _READINGS if name not in ("conversation", "opening")}
    | SAMPLED,
)
_STANDING = [*_ROLLOUT, *_HELD_FIXED, "group_number", "step_number", "form"]
_STANDING += ["advantage", "reward", "outcome", "response_chars", "response_tokens"]
ABOUT_TEXT["standings"] = Table(
    "One rollout, with only the columns needed to compute `push`",
    {name: _READINGS[name] for name in _STANDING},
)
ABOUT_TEXT["own_sums"] = Table("`sums` for the user's own behaviors", ABOUT_TEXT["sums"].columns)
