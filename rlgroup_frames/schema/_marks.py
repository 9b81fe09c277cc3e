"""The tables about named behaviors and the user's own."""

import polars as pl

from rlgroup_frames.schema._columns import DATA_SOURCE, FLOAT, ROLLOUT, SOURCE, STEP, TEXT, Table

MARKS = Table(
    "One behavior in one rollout. A built-in behavior has a row only where it occurs, "
    "and your own have one for every rollout",
    {
        **ROLLOUT,
        "name": (TEXT, "The behavior."),
        "value": (FLOAT, "Above 0 if the rollout shows the behavior. Null if it was not measured."),
        "quote": (TEXT, "The text that shows the behavior, with secrets masked."),
        **DATA_SOURCE,
        **SOURCE,
    },
)
BEHIND_MARKS = {
    "own_marks": Table("One of the user's own behaviors in one rollout", MARKS.columns),
    "matches": Table(
        "One of the user's patterns in one rollout, in the order of `rollouts`",
        {name: MARKS.columns[name] for name in ("name", "value", "quote")},
    ),
    "rollout_keys": Table(
        "One rollout, with the hashes under which its measured values are saved",
        {
            "run_id": STEP["run_id"],
            "rollout_id": ROLLOUT["rollout_id"],
            **SOURCE,
            "key": (pl.UInt64(), "Hash of its logged content, without the file and run names."),
            "bare_key": (pl.UInt64(), "Hash of only the content that no parsing option changes."),
            "place_key": (pl.UInt64(), "Hash of its run, id, file and line."),
        },
    ),
}
