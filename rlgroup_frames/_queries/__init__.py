"""Questions about a run that are no checks: one group, other settings, prompts, another run."""
