"""Named behaviors: what a policy may do to get round its task, known beforehand."""
