"""What the pages know of one audit, and the work that they share."""

from collections import OrderedDict
from threading import Lock
from typing import Any

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._errors import unknown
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
        # Searches take turns, which bounds memory. The catalog is not made to be shared.
        self._searching, self.catalog_lock = Lock(), Lock()

    def select_run(self, name: str) -> Result:
        """The result, as if this run were the only one."""
        runs = {mask_secrets(run.run_id): run for run in self.result.runs}
        if name not in runs:
            raise unknown("run", name, runs)
        leads = [lead for lead in self.result.leads if lead.run_id == runs[name].run_id]
        return replace(self.result, runs=[runs[name]], leads=leads)

    def search(self, wanted: Filter) -> pl.DataFrame:
        with self._searching:
            if wanted not in self._matches:
                self._matches[wanted] = find_matches(self.snapshot, wanted)
            self._matches.move_to_end(wanted)
            if len(self._matches) > _SEARCHES_KEPT:
                self._matches.popitem(last=False)
            return self._matches[wanted]

    def can_filter(self, behavior: str | None) -> bool:
        """Whether each rollout can be tested for it. Traits such as length are only summed."""
        return behavior in self.snapshot.marks or behavior in self.snapshot.phrases
