"""Every table's columns, with their types and meanings. `docs/tables.md` is generated from this."""

from rlgroup_frames.schema._agents import OF_AGENTS, STORED_CALLS
from rlgroup_frames.schema._columns import Table
from rlgroup_frames.schema._factors import REWARD_FACTORS
from rlgroup_frames.schema._internal import INTERNAL
from rlgroup_frames.schema._internal import STORED as STORED
from rlgroup_frames.schema._internal import TEXT_COLUMNS as TEXT_COLUMNS
from rlgroup_frames.schema._marks import BEHIND_MARKS, MARKS
from rlgroup_frames.schema._public import PUBLIC
from rlgroup_frames.schema._results import RESULTS
from rlgroup_frames.schema._text import ABOUT_TEXT
from rlgroup_frames.schema._time import OVER_TIME
from rlgroup_frames.schema._tokens import BEHIND_TOKENS, OF_TOKENS

__all__ = ["TABLES", "Table"]

# What an audit publishes. These columns are part of the compatibility promise.
TABLES: dict[str, Table] = PUBLIC | RESULTS | OF_AGENTS | OVER_TIME | OF_TOKENS
TABLES |= {"marks": MARKS, "reward_factors": REWARD_FACTORS}
# The public tables and the internal ones, which may change in any release.
DECLARED: dict[str, Table] = TABLES | INTERNAL | ABOUT_TEXT | BEHIND_MARKS | BEHIND_TOKENS
DECLARED |= {"tool_calls": STORED_CALLS}
