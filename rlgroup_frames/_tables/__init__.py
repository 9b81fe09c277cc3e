"""From stored rows to tables. Each derived table is one registered function in this package."""

from rlgroup_frames._tables import (  # noqa: F401 (importing a module registers its tables)
    advantages,
    answers,
    behaviors,
    components,
    episodes,
    grouping,
    groups,
    messages,
    readings,
    rescored,
    rollouts,
    runs,
    suspicions,
    tools,
    traits,
)
from rlgroup_frames._tables.time import changes, metrics, series  # noqa: F401
