"""Describe rollouts whose two lists of log-probabilities cannot be aligned."""

import polars as pl

from rlgroup_frames._words import pluralize


def describe_unpaired(rows: pl.DataFrame) -> str:
    """Say how many rows of `rollout_mismatch` these are, since when, and which list is short."""
    surplus, ways = rows["surplus"], []
    for side, lack in (("trainer", -surplus), ("sampler", surplus)):
        if sizes := lack.filter(lack > 0).unique().sort().to_list():
            least = f"{sizes[0]:,} to " if len(sizes) > 1 else ""
            ways.append(f"the {side}'s list is shorter by {least}{pluralize(sizes[-1], 'token')}")
    if (surplus == 0).any():
        ways.append("neither list is as long as the loss mask")
    since = f" from step {rows['step'].min()!s} on" if rows["step"].count() else ""
    return (
        f"In {pluralize(len(rows), 'rollout')}{since}, the two sides' log-probabilities cannot be "
        f"compared: {', or '.join(ways)}."
    )
