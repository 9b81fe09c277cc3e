"""The queries behind commands and pages: one group, other settings, prompts, comparisons."""

# Re-exported so that `_report` can pass a catalog to a query without importing the engine.
from rlgroup_frames._engine.catalog import Catalog as Catalog
