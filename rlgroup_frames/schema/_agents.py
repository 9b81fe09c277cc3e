"""The tables about tool calls."""

from rlgroup_frames.schema._columns import (
    BOOL,
    DATA_SOURCE,
    FLOAT,
    INT,
    ROLLOUT,
    SOURCE,
    STEP,
    TEXT,
    Table,
)

_TOOL = {"tool": (TEXT, "The tool's name. For fenced code, its language.")}

OF_AGENTS = {
    "tool_calls": Table(
        "One tool call that the policy made, where its run has text",
        {
            **ROLLOUT,
            **DATA_SOURCE,
            "position": (INT, "That of the message which makes it, as in `messages`."),
            "turn": (INT, "Which of the policy's turns that is, from 1."),
            "n_turns": (INT, "The rollout's turns."),
            **_TOOL,
            "arguments": (TEXT, "Its arguments, mostly as JSON."),
            "result": (
                TEXT,
                "What came back, or null. The files hold only its place in `rollouts`.",
            ),
            "well_formed": (BOOL, "Whether it is closed, parses and names a tool."),
            "problem": (TEXT, "`unclosed`, `unparsable` or `nameless`, if it is not."),
            "is_error": (BOOL, "Whether the result is an error. Null without a result."),
            "error": (TEXT, "The line that says what went wrong."),
            "is_repeat": (BOOL, "Whether the rollout had already made the very same call."),
            **SOURCE,
        },
    ),
    "tools": Table(
        "One tool in a run's training",
        {
            "run_id": STEP["run_id"],
            **_TOOL,
            "n_calls": (INT, "Calls."),
            "n_errors": (INT, "Those whose result is an error."),
            "commonest_error": (TEXT, "The commonest of these, with N for a number."),
            "push": (FLOAT, "The push on using it, summed over the steps."),
            "z": (FLOAT, "That push over the root of its groups' squared pushes."),
            "effect": (FLOAT, "The reward with it, less that of siblings without it."),
        },
    ),
}

# `rollouts` holds the only copy of a result.
STORED_CALLS = Table(
    "A row of `tool_calls` as it is stored",
    {name: column for name, column in OF_AGENTS["tool_calls"].columns.items() if name != "result"}
    | {
        "result_column": (TEXT, "The column of `rollouts` that holds the result."),
        "result_start": (INT, "Its first character there, from 0."),
        "result_length": (INT, "Its length in characters."),
    },
)
