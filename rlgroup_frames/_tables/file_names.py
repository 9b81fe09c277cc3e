"""Signs in the names of a run's files that it pools several epochs, steps or runs."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from rlgroup_frames._formats import FORMATS
from rlgroup_frames._formats.base import Layout, Trait
from rlgroup_frames._formats.places import FILE_ID
from rlgroup_frames._store.manifest import Log

# A capital parts a counter's name from the words before it: `trainIter` has one, `writer` none.
_LEADING_WORDS = r"(?-i:[A-Za-z]*[a-z](?=[A-Z][a-z]))?"


def _counter(names: str) -> re.Pattern[str]:
    """Finds one of the names, with all that is joined to it, and then its number."""
    pattern = rf"(?<![a-z])({_LEADING_WORDS}(?:{names})[_=-]?)(\d{{1,9}})"
    return re.compile(pattern, re.IGNORECASE)


# `ep` is an epoch only before another counter. After the step, it more often counts episodes.
_EPOCH = _counter(r"[a-z]*epoch|iteration|iter|round|ep(?=[_=-]?\d+\D+\d)")
_BATCH = _counter("step|batch|update")


def parting_columns(logs: Collection[Log]) -> dict[str, str]:
    """The `--column` settings that part files which share a step, and differ in another counter.

    `step` is among them if the epoch was taken for the step, as in `epoch1_batch5`, or if no step
    was found. `run_id` is among them if the steps start again in each epoch.
    """
    has_no_steps = all(
        Trait.HOME_MADE in FORMATS[log.layout.format].traits and log.steps() <= {None}
        for log in logs
    )
    named = [
        (layout, epoch)
        for layout in (log.layout for log in logs)
        if (has_no_steps or layout.step is not None) and (epoch := _EPOCH.search(layout.name))
    ]
    batches = [
        (int(epoch[2]), batch)
        for layout, epoch in named
        if has_no_steps or ("step" in layout.from_path and layout.step == int(epoch[2]))
        if (batch := _BATCH.search(layout.name, epoch.end()))
    ]
    columns = {}
    finer = {(epoch, int(batch[2])) for epoch, batch in batches}
    places = {(int(epoch[2]), layout.step) for layout, epoch in named if layout.step is not None}
    if len(finer) > len({epoch for epoch, _ in finer}):
        columns["step"], places = _from_path(batches[0][1]), finer
    epochs, steps = {epoch for epoch, _ in places}, {step for _, step in places}
    # One epoch's last step may be the next one's first.
    if len(places) - len(steps) >= len(epochs) > 1:
        columns["run_id"] = _from_path(named[0][1])
    return columns


def _from_path(counter: re.Match[str]) -> str:
    return rf"path:(?<![a-zA-Z]){counter[1]}(\d+)"


def ids_recur(layouts: Sequence[Layout]) -> bool:
    """Whether several ids in the files' names each come at several steps, as runs' ids would."""
    found = {(n[1], own.step) for own in layouts if (n := FILE_ID.search(own.name))}
    return sum(steps > 1 for steps in Counter(name for name, _ in found).values()) > 1
