"""The exact checks. To add one, write a function with `@check` in one of these modules."""

from rlgroup_frames._checks import (  # noqa: F401 (importing a module registers its checks)
    advantages,
    agents,
    calls,
    general,
    grader,
    groups,
    lengths,
    log,
    mismatch,
    ranking,
    rewards,
    rounding,
    scorers,
    signal,
    sizes,
    summaries,
    text,
    time,
    tokens,
    trainer,
)
from rlgroup_frames._checks.base import CHECKS

__all__ = ["CHECKS"]
