"""The internal table that the general questions are asked of."""

from rlgroup_frames.schema._columns import Table
from rlgroup_frames.schema._conversation import SAMPLED
from rlgroup_frames.schema._text import ABOUT_TEXT

_READINGS = ABOUT_TEXT["readings"].columns
EXAMINED = Table(
    "One rollout of the sample that is searched for leads",
    {
        **{name: _READINGS[name] for name in _READINGS if name not in ("conversation", "opening")},
        **SAMPLED,
    },
)
