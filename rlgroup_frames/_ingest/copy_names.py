"""Give a copy its original's name, so that `latest.jsonl` does not become a separate run."""

import re
from collections import defaultdict
from pathlib import PurePath

from rlgroup_frames._ingest.file_names import get_name_and_step, parse_name
from rlgroup_frames._ingest.fingerprints import Fingerprints
from rlgroup_frames._ingest.overlaps import overlaps_in
from rlgroup_frames._store.manifest import Log, StepKey

_COPY_WORD = re.compile(
    r"(?<![a-z])(latest|last|best|final|current|old|prev|orig|saved|tmp|copy|backup|bak)(?![a-z])",
    re.IGNORECASE,
)


def is_named_a_copy(log: Log) -> bool:
    return bool(_COPY_WORD.search(PurePath(log.path).name))


def name_copies(logs: list[Log], changed: set[Log], prints: Fingerprints) -> None:
    """Set `named_like` on each changed log of a run that is a copy of other logs."""
    names = {parse_name(log)._replace(shard="") for log in logs}
    if len(names) < 2 and not any(log.named_like for log in logs):
        return
    keys = {log: log.step_keys() for log in logs}
    holders = defaultdict[StepKey, list[Log]](list)

    def original_first(log: Log) -> tuple[object, ...]:
        return log in changed, is_named_a_copy(log), -len(keys[log]), len(log.path), log.path

    for log in sorted(logs, key=original_first):
        if log in changed:
            others = dict.fromkeys(other for key in keys[log] for other in holders[key])
            originals = [
                other
                for other in sorted(others, key=lambda other: other.path != log.path)
                if any(overlaps_in(log, other, {key}, prints) for key in keys[log] & keys[other])
            ]
            # A second run with the same seed soon has steps that differ.
            is_copy = originals and all(
                any(overlaps_in(log, other, {key}, prints) for other in originals)
                for key in keys[log]
            )
            if is_copy or (originals and is_named_a_copy(log)):
                log.named_like = get_name_and_step(originals[0])
        for key in keys[log]:
            holders[key].append(log)
