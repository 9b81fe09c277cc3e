"""Measures, which give one value per rollout, and the questions that are asked of them."""

from rlgroup_frames._measures import (  # noqa: F401 (importing a module registers its tables)
    behaviors,
    factors,
    readings,
    sample,
    search,
    sums,
    suspicions,
    tools,
    traits,
)
from rlgroup_frames._measures.facts import agents, logprobs, outcomes, responses  # noqa: F401
from rlgroup_frames._measures.own import marks  # noqa: F401
from rlgroup_frames._measures.time import changes, series  # noqa: F401
