"""Turn a run's sample into measures, and ask each the same five questions."""

from rlgroup_frames._measures.search import examined, structure  # noqa: F401 (they register)
