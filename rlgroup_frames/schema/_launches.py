"""How a run from before a restart is named."""

# The suffix of its name, as in `exp~launch2`.
LAUNCH_ENDING = r"~launch\d+$"
