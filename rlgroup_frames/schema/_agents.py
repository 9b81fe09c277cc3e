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
        "One tool call that the policy made. A run without text has no rows",
        {
            **ROLLOUT,
            **DATA_SOURCE,
            "position": (INT, "The `position` in `messages` of the message that makes the call."),
            "turn": (INT, "The policy's turn that makes the call, counted from 1."),
            "n_turns": (INT, "The number of turns in the rollout."),
            **_TOOL,
            "arguments": (TEXT, "The call's arguments, usually as JSON."),
            "result": (
                TEXT,
                "What the tool returned, or null. Not in the Parquet file, since `rollouts` holds "
                "the text.",
            ),
            "well_formed": (BOOL, "Whether the call is closed, parses and names a tool."),
            "problem": (TEXT, "Why it is not well formed: `unclosed`, `unparsable` or `nameless`."),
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
            "n_calls": (INT, "Calls to the tool."),
            "n_errors": (INT, "Calls whose result is an error."),
            "commonest_error": (TEXT, "The most common error, with each number replaced by N."),
            "push": (FLOAT, "How strongly the advantages favor using the tool, summed over steps."),
            "z": (FLOAT, "`push` as a z-score. Beyond ±3 it is rarely chance."),
            "effect": (
                FLOAT,
                "The reward of rollouts that use the tool, minus that of siblings that do not.",
            ),
        },
    ),
}

# A result's text is stored only in `rollouts`. A stored call says where to find it.
STORED_CALLS = Table(
    "A row of `tool_calls` as it is stored",
    {name: column for name, column in OF_AGENTS["tool_calls"].columns.items() if name != "result"}
    | {
        "result_column": (TEXT, "The column of `rollouts` that holds the result."),
        "result_start": (INT, "Where the result starts in that column, from 0."),
        "result_length": (INT, "The result's length in characters."),
    },
)
