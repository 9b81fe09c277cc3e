"""One audit's data and caches, which all of the viewer's pages share."""

from collections import OrderedDict
from threading import Lock
from typing import Any

import polars as pl

from rlgroup_frames._errors import make_unknown_error
from rlgroup_frames._queries.browsing.filters import Filter
from rlgroup_frames._queries.browsing.listing import find_matches
from rlgroup_frames._queries.browsing.snapshot import Snapshot
from rlgroup_frames._report.result import Result
from rlgroup_frames._secrets import mask_secrets

_SEARCHES_KEPT = 4


class Site:
    def __init__(self, snapshot: Snapshot, result: Result) -> None:
        self.snapshot, self.result = snapshot, result
        self._matches = OrderedDict[Filter, pl.DataFrame]()
        # What each run's first page shows. The page of all runs is under None.
        self.verdicts: dict[str | None, dict[str, Any]] = {}
        # Searches run one at a time, to bound memory. The catalog is not thread-safe.
        self._searching, self.catalog_lock = Lock(), Lock()

    def select_run(self, name: str) -> Result:
        """The result for one run, by its masked name."""
        runs = {mask_secrets(run.run_id): run for run in self.result.runs}
        if name not in runs:
            raise make_unknown_error("run", name, runs)
        return self.result.select_run(runs[name])

    def search(self, wanted: Filter) -> pl.DataFrame:
        with self._searching:
            if wanted not in self._matches:
                self._matches[wanted] = find_matches(self.snapshot, wanted)
            self._matches.move_to_end(wanted)
            if len(self._matches) > _SEARCHES_KEPT:
                self._matches.popitem(last=False)
            return self._matches[wanted]

    def can_filter(self, behavior: str | None) -> bool:
        """Whether rollouts can be filtered by a behavior. Built-in ones are stored only as sums."""
        return behavior in self.snapshot.marks or behavior in self.snapshot.phrases
