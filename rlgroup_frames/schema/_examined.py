"""The internal table that the general questions are asked of."""

import polars as pl

from rlgroup_frames.schema._columns import BOOL, FLOAT, INT, TEXT, Table
from rlgroup_frames.schema._text import ABOUT_TEXT

_READINGS = ABOUT_TEXT["readings"].columns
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
EXAMINED = Table(
    "One rollout of the sample that is searched for leads",
    {
        **{name: _READINGS[name] for name in _READINGS if name not in ("sampled_words", "opening")},
        **CONVERSATION,
        "draw": (FLOAT, "Its group's lot, from 0 to 1. A smaller sample keeps the lower ones."),
    },
)
