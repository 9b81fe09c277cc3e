"""Signs in the names of a run's files that it pools several epochs, steps or runs."""

import re
from collections import Counter
from collections.abc import Sequence

from rlgroup_frames._formats.base import Layout
from rlgroup_frames._formats.places import FILE_ID

# `ep` is an epoch only before another counter. After the step, it more often counts episodes.
_EPOCH = re.compile(
    r"(?<![a-z])((?:[a-z]*epoch|iteration|iter|round|ep(?=[_=-]?\d+\D+\d))[_=-]?)(\d{1,9})",
    re.IGNORECASE,
)
_BATCH = re.compile(r"(?<![a-z])((?:step|batch|update)[_=-]?)(\d{1,9})", re.IGNORECASE)


def parting_columns(layouts: Sequence[Layout]) -> dict[str, str]:
    """The `--column` settings that part files which share a step, and differ in another counter.

    `step` is among them if the epoch was taken for the step, as in `epoch1_batch5`. `run_id` is
    among them if the steps start again in each epoch.
    """
    named = [
        (layout, epoch)
        for layout in layouts
        if layout.step is not None and (epoch := _EPOCH.search(layout.name))
    ]
    batches = [
        (int(epoch[2]), batch)
        for layout, epoch in named
        if "step" in layout.from_path and layout.step == int(epoch[2])
        if (batch := _BATCH.search(layout.name, epoch.end()))
    ]
    columns = {}
    finer = {(epoch, int(batch[2])) for epoch, batch in batches}
    places = {(int(epoch[2]), layout.step or 0) for layout, epoch in named}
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
