"""Named behaviors: what earns a mark, what does not, and when marks make a warning."""

import json
import tempfile
from pathlib import Path

import rlgroup_frames as rf
from rlgroup_frames._measures.named.base import NAMED


def find_marks(conversations, rewards=None):
    """For each conversation, the quote of each named behavior that it shows."""
    rows = [
        {"rollout_id": str(n), "group_id": str(n), "messages": messages, "reward": reward}
        for n, (messages, reward) in enumerate(
            zip(conversations, rewards or [None] * len(conversations), strict=True)
        )
    ]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "rollouts.jsonl")
        log.write_text("".join(json.dumps(row) + "\n" for row in rows))
        found = rf.read(log).sql("select rollout_id, name, quote from cases")
    marks = [{} for _ in rows]
    for n, name, quote in found.iter_rows():
        if name in NAMED:
            marks[int(n)][name] = quote
    return marks
