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
    "ending": (TEXT, "The last characters of such a response."),
    "other_script": (TEXT, "A script that it uses and its prompt does not."),
    "after_answer": (TEXT, "The start of what follows its answer, if that is no closing remark."),
}
_HELD_FIXED = {
    "clean_outcome": _ANSWERS["outcome"],
    "rightness": (INT, "1 without an answer, 2 if wrong, 3 if right, and null if unproved."),
}
_CALLS = {
    "tools": (pl.List(TEXT), "The tools that it called. These columns are null without calls."),
    "n_calls": (INT, "Its calls."),
    "n_errors": (INT, "Those answered with an error."),
    "n_repeated": (INT, "Those that it had made before."),
    "last_call": (INT, "The turn of the last one."),
}
_SUMS = {
    **STEP,
    "data_source": _ANSWERS["data_source"],
    "kind": PUBLIC["behaviors"].columns["kind"],
    "name": PUBLIC["behaviors"].columns["name"],
    "pattern": PUBLIC["behaviors"].columns["pattern"],
    "is_mean": PUBLIC["behaviors"].columns["is_mean"],
    "n_tests": (INT, "How many tests the search that found the phrase made."),
    "in_prompts": (BOOL, "Whether most prompts have the phrase too."),
    "span": (FLOAT, "The range of the data source's outcomes."),
    "n": (INT, "Rollouts for which it is known."),
    "total": (FLOAT, "Those that have it, or the sum of a measure."),
    "mass": (FLOAT, "The sum of absolute advantages."),
    "push": PUBLIC["behavior_steps"].columns["push"],
    "push_squares": (FLOAT, "The sum of each group's squared push."),
    "gain": (FLOAT, "The push with rewards in place of advantages."),
    "spread": (FLOAT, "Its sum of squares within groups."),
    "unearned": (FLOAT, "The outcome's push on it, with rightness and length held fixed."),
    "unearned_if_wrong": (FLOAT, "The part of that among wrong answers."),
    "unearned_squares": (FLOAT, "The sum of each group's squared unearned push."),
    "unearned_variance": (FLOAT, "The variance of that push, were outcomes shuffled."),
    "unearned_spread": (FLOAT, "Its sum of squares among equally right siblings."),
    "example_strength": (FLOAT, "How well the example shows the push."),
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
            "measures": (ANY_FIELDS, "Its value of each measure that is taken of all rollouts."),
            "quotes": (ANY_FIELDS, "Its quote for each of those that has cases."),
            "draw": (FLOAT, "Its group's lot, from 0 to 1. A smaller sample keeps the lower ones."),
            "conversation": (
                pl.List(pl.Struct({name: dtype for name, (dtype, _) in SAMPLED.items()})),
                "Its texts as `examined` has them, as one item. Null outside the sample.",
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
            "n_judged": (INT, "Those with a reference and a form to compare it in."),
            "n_right": (INT, "Those that match it."),
            "n_known": (INT, "Those known to be right or wrong. 0 if too few are for a share."),
            "n_known_right": (INT, "The right ones among them, in whatever form."),
            "n_graded": (INT, "Judged rollouts that the grader plainly accepted or rejected."),
            "n_agreeing": (INT, "Those that it accepted if right, and rejected if not."),
            "n_accepted": (INT, "Those that it accepted."),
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
            "words": (TEXT, "What the policy wrote. Of a very long response, both ends."),
            "prompt": (TEXT, "The start of the prompt, on the group's first rollout."),
        },
    ),
    "group_texts": Table(
        "One sampled group, with its responses compared",
        {
            **{name: column for name, column in _ROLLOUT.items() if name != "rollout_id"},
            "group_number": GROUPED["group_number"],
            "similarity": (FLOAT, "The share of their pairs of words that long siblings share."),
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
            "metric": (TEXT, "Its name in `series`. Null if it is not followed there."),
            "form": _ANSWERS["form"],
            **SOURCE,
            "n_rollouts": STATISTICS["n_rollouts"],
            "low": (FLOAT, "The lowest value."),
            "high": (FLOAT, "The highest."),
            "n_groups": (INT, "Groups that have a value."),
            "group_total": (FLOAT, "The sum of their means."),
            "group_squares": (FLOAT, "The sum of those means' squares."),
            "own_squares": (FLOAT, "A component's squares, in groups whose outcome varies."),
            "reward_squares": (FLOAT, "The same for the total reward."),
            "products": (FLOAT, "The sum of the two's products."),
        },
    ),
    "phrase_sums": Table("One phrase in one data source and step, within the sample", _SUMS),
    "behavior_sums": Table(
        "A row of `behaviors` in one step, also pooled over all data sources", _SUMS
    ),
}
_STANDING = [*_ROLLOUT, *_HELD_FIXED, "group_number", "step_number", "form"]
_STANDING += ["advantage", "reward", "outcome", "response_chars", "response_tokens"]
ABOUT_TEXT["standings"] = Table(
    "One rollout, with just what the push on a behavior is worked out from",
    {name: ABOUT_TEXT["readings"].columns[name] for name in _STANDING},
)
ABOUT_TEXT["own_sums"] = Table("`sums` for the user's own behaviors", ABOUT_TEXT["sums"].columns)
