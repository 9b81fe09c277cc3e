"""From stored rows to tables. Each derived table is one registered function in this package."""

from rlgroup_frames._tables import (  # noqa: F401 (importing a module registers its tables)
    advantages,
    answers,
    component_values,
    components,
    episodes,
    grouping,
    groups,
    messages,
    metrics,
    plan,
    rescored,
    rollout_keys,
    rollouts,
    runs,
    tokens,
    tools,
)
