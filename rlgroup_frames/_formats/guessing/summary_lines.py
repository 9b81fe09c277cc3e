"""Recognize lines and files that summarize rollouts, so that they are not read as rollouts."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from rlgroup_frames._formats.guessing.fields import CONVERSATION, list_aliases, match_names
from rlgroup_frames._io.records import Record

_MARK = re.compile(r"_*(is_)?(summary|config|meta|metadata|header|footer|aggregate|stats)_*", re.I)
_STATISTIC = re.compile(
    r"(^|[_/])(mean|avg|average|std|total|count|n|num|accuracy|loss|lr|elapsed|pass@\w+)([_/]|$)",
    re.IGNORECASE,
)
_COUNTS = "n count num_samples n_samples num_rollouts n_rollouts num_examples total num_correct"
_KINDS = ["type", "kind", "event", "record"]
_SIDE_NAME = re.compile(r"summar|config|metrics|stats|args|metadata|overview", re.IGNORECASE)


def is_marked(record: Record) -> bool:
    """Whether a record calls itself a summary, as in `{"type": "config"}`."""
    return any(_MARK.fullmatch(str(record[name])) for name in match_names(record, _KINDS))


def is_summary_line(record: Record, *, may_be_rollout: bool) -> bool:
    """Whether a record without a prompt, response, group or task is a summary."""
    if is_marked(record) or any(map(_MARK.fullmatch, record)):
        return True
    return not may_be_rollout and any(map(_STATISTIC.search, record))


def is_summary_file(sample: Sequence[Record], path: PurePath) -> bool:
    """Whether a table has only statistics by task or by step, and no text from the policy."""
    names = list(sample[0])
    if match_names(names, list_aliases("response", "rollout_id") + CONVERSATION):
        return False
    keys = match_names(names, list_aliases("task_id", "prompt", "group_id", "step"))
    reward_fields = match_names(names, list_aliases("reward"))
    rows = [str([record.get(name) for name in keys]) for record in sample]
    has_lists = any(type(sample[0][name]) is list for name in reward_fields)
    # Means of several rollouts are rarely all 0 or 1.
    rewards = {str(r.get(name)) for name in reward_fields for r in sample}
    is_binary = len(sample) > 10 and bool(rewards) and rewards <= {"0", "1", "0.0", "1.0"}
    has_counts = match_names(names, _COUNTS.split()) and not is_binary
    is_summed = _SIDE_NAME.search(path.stem) or has_counts
    return bool(is_summed) and len(set(rows)) == len(rows) and not has_lists
