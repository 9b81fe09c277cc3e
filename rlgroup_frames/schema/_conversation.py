"""The columns of a conversation that has been taken apart."""

import polars as pl

from rlgroup_frames.schema._columns import BOOL, FLOAT, INT, TEXT

# Of a longer response, the sample keeps both ends.
SAMPLED_CHARS = 8000
CONVERSATION = {
    "words": (TEXT, "What the policy wrote. Of any long text here, both ends are kept."),
    "prompt": (TEXT, "The prompt."),
    "reference": (TEXT, "The reference answer."),
    "extra": (TEXT, "The other logged fields, as a JSON object."),
    "replies": (TEXT, "What tools, users and the environment answered."),
    "arguments": (TEXT, "The arguments of its tool calls, a line for each."),
    "argument_names": (pl.List(TEXT), "The arguments that it passed, as `tool.name`."),
    "roles": (TEXT, "The role of each message after the prompt, joined by spaces."),
    "n_tool_replies": (INT, "Its messages from tools."),
    "most_same_replies": (INT, "How often it got the reply that it got most often."),
    "longest_reply": (INT, "The characters of the longest reply."),
    "empty_replies": (FLOAT, "The share of replies that are blank, or an empty list or object."),
    "has_empty_turn": (BOOL, "Whether a turn of the policy is blank."),
    "has_repeated_message": (BOOL, "Whether a message stands twice in a row."),
    "tool_errors_said": (pl.List(TEXT), "Its tools' errors, with N for a number."),
}
SAMPLED = {
    **CONVERSATION,
    "prompt_chars": (INT, "The characters of the whole prompt."),
    "prompt_start": (TEXT, "The start of the prompt, on the group's first rollout."),
}
