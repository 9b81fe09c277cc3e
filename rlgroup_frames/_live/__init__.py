"""Save the rollouts of a live Agent Lightning run, which writes no logs of its own."""
