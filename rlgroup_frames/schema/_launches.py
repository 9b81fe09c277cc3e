"""How the run of an earlier launch is named."""

# What follows the name of its run, as in `exp~launch2`.
LAUNCH_ENDING = r"~launch\d+$"
