"""The tables about named behaviors and the user's own."""

import polars as pl

from rlgroup_frames.schema._columns import DATA_SOURCE, FLOAT, ROLLOUT, SOURCE, STEP, TEXT, Table

MARKS = Table(
    "A named behavior in a rollout that shows it, or one of your own in any rollout",
    {
        **ROLLOUT,
        "name": (TEXT, "The behavior."),
        "value": (FLOAT, "Above 0 means shown. Null means not measured."),
        "quote": (TEXT, "The text that shows it, with secrets masked."),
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
        "One rollout, and the digests under which its values are kept",
        {
            "run_id": STEP["run_id"],
            "rollout_id": ROLLOUT["rollout_id"],
            **SOURCE,
            "key": (pl.UInt64(), "Of what the log says about it, less the names of file and run."),
            "bare_key": (pl.UInt64(), "Of the part of that which no way of parsing changes."),
            "place_key": (pl.UInt64(), "Of its run, id, file and line."),
        },
    ),
}
