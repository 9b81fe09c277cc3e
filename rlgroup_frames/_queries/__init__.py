"""Questions about a run that are no checks: one group, other settings, prompts, another run."""

# Whoever shows results hands this to a query, and reads no table from it.
from rlgroup_frames._engine.catalog import Catalog as Catalog
