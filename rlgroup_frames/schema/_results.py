"""The published tables that hold an audit's results."""

import polars as pl

from rlgroup_frames.schema._columns import FLOAT, INT, TEXT, Table

RESULTS = {
    "leads": Table(
        "One item in a run's ranked list of problems, with its symptoms merged in",
        {
            "run_id": (
                TEXT,
                "The run. Null if there are several, and the evidence does not say which.",
            ),
            "rank": (INT, "Its position in the run's list, from 1."),
            "severity": (TEXT, "`error`, `warning` or `info`."),
            "check": (TEXT, 'The check that raised it. In SQL, write `"check"` or `leads.check`.'),
            "measure": (TEXT, "The field, phrase or other measure that it is about."),
            "message": (TEXT, "What was seen, where and since when, with an example."),
            "advice": (TEXT, "What to do next."),
            "onset_step": (INT, "The step at which it began."),
            "count": (INT, "The number of rollouts affected."),
            "split": (TEXT, "The split, if only one is affected."),
            "data_source": (TEXT, "The data source, if only one is affected."),
            "explains": (pl.List(TEXT), "The checks whose findings are its symptoms."),
        },
    ),
    "findings": Table(
        "The result of one check in the last audit. With several runs, it describes the "
        "worst one, and the counts cover all",
        {
            "name": (TEXT, "The check."),
            "status": (TEXT, "`passed`, `flagged` or `skipped`."),
            "severity": (TEXT, "`error`, `warning` or `info`."),
            "count": (INT, "How many were affected."),
            "total": (INT, "How many were examined."),
            "unit": (TEXT, "What `count` and `total` count."),
            "new": (INT, "Evidence rows that the store's previous audit did not have."),
            "first_step": (INT, "The first affected step."),
            "message": (TEXT, "What was found, or why the check could not run."),
            "action": (TEXT, "What to do next."),
            "query": (TEXT, "SQL that returns all the evidence."),
            "onset_step": (INT, "The step at which the affected share rose above its usual level."),
            "recent_rate": (FLOAT, "The share that are affected in the latest steps."),
            "trend": (TEXT, "`rising`, `steady`, or `over` if the problem has stopped."),
            "explained_by": (TEXT, "The finding that this one is a symptom of."),
        },
    ),
}
