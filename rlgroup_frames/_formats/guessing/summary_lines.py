"""Tell the lines and files that sum rollouts up from the rollouts themselves."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from rlgroup_frames._formats.guessing.fields import CONVERSATION, aliases, candidates
from rlgroup_frames._io.records import Record

_MARK = re.compile(r"_*(is_)?(summary|config|meta|metadata|header|footer|aggregate|stats)_*", re.I)
_FIGURE = re.compile(
    r"(^|[_/])(mean|avg|average|std|total|count|n|num|accuracy|loss|lr|elapsed|pass@\w+)([_/]|$)",
    re.IGNORECASE,
)
_COUNTS = "n count num_samples n_samples num_rollouts n_rollouts num_examples total num_correct"
_KINDS = ["type", "kind", "event", "record"]
_SIDE_NAME = re.compile(r"summar|config|metrics|stats|args|metadata|overview", re.IGNORECASE)


def is_marked(record: Record) -> bool:
    """Whether a record calls itself a summary, as in `{"type": "config"}`."""
    return any(_MARK.fullmatch(str(record[name])) for name in candidates(record, _KINDS))


def is_summary_line(record: Record, *, may_be_rollout: bool) -> bool:
    """For a record that names no prompt, response, group or task."""
    if is_marked(record) or any(map(_MARK.fullmatch, record)):
        return True
    return not may_be_rollout and any(map(_FIGURE.search, record))


def is_summary_file(sample: Sequence[Record], path: PurePath) -> bool:
    """Whether a table has figures by task or by step, and nothing that a policy wrote."""
    names = list(sample[0])
    if candidates(names, [*aliases("response"), *CONVERSATION, *aliases("rollout_id")]):
        return False
    keys = candidates(names, [*aliases("task_id"), *aliases("prompt"), *aliases("group_id")])
    keys += candidates(names, aliases("step"))
    rows = [str([record.get(name) for name in keys]) for record in sample]
    has_lists = any(type(sample[0][name]) is list for name in candidates(names, aliases("reward")))
    # Means of several rollouts are seldom all 0 or 1.
    rewards = {str(r.get(name)) for name in candidates(names, aliases("reward")) for r in sample}
    is_binary = len(sample) > 10 and bool(rewards) and rewards <= {"0", "1", "0.0", "1.0"}
    has_counts = candidates(names, _COUNTS.split()) and not is_binary
    is_summed = _SIDE_NAME.search(path.stem) or has_counts
    return bool(is_summed) and len(set(rows)) == len(rows) and not has_lists
