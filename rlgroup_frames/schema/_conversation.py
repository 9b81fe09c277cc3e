"""The columns that describe a sampled rollout's conversation."""

import polars as pl

from rlgroup_frames.schema._columns import BOOL, FLOAT, INT, TEXT

# The sample keeps only the start and the end of a longer response.
SAMPLED_CHARS = 8000
SAMPLED = {
    "words": (TEXT, "What the policy wrote. Each long text here is cut to its start and end."),
    "prompt": (TEXT, "The prompt."),
    "reference": (TEXT, "The reference answer."),
    "extra": (TEXT, "The other logged fields, as a JSON object."),
    "replies": (TEXT, "What tools, users and the environment answered."),
    "arguments": (TEXT, "The arguments of its tool calls, one call per line."),
    "argument_names": (pl.List(TEXT), "The names of those arguments, as `tool.name`."),
    "roles": (TEXT, "The role of each message after the prompt, joined by spaces."),
    "n_tool_replies": (INT, "The number of messages from tools."),
    "most_same_replies": (INT, "How many times its most frequent reply occurs."),
    "longest_reply": (INT, "The length of the longest reply, in characters."),
    "empty_replies": (FLOAT, "The share of replies that are blank, or an empty list or object."),
    "has_empty_turn": (BOOL, "Whether a turn of the policy is blank."),
    "has_repeated_message": (BOOL, "Whether the same message appears twice in a row."),
    "tool_errors_said": (
        pl.List(TEXT),
        "The errors that its tools returned, with each number replaced by N.",
    ),
    "prompt_chars": (INT, "The length of the whole prompt, in characters."),
    "prompt_start": (TEXT, "The start of the prompt. Set only on the group's first rollout."),
}
