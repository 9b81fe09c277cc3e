"""What the reward favors: length, format, behaviors and components, fitted within groups."""

from rlgroup_frames._measures.factors import table  # noqa: F401 (it registers)
