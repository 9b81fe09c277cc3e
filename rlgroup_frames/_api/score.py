"""`score`: compare a behavior's values with the user's labels."""

import os
from pathlib import Path
from typing import Any

import polars as pl

from rlgroup_frames._api.run import open_run
from rlgroup_frames._api.views import Score
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._queries.scoring import label_rollouts, score_labels


def score(run: Any, behavior: str, labels: Any) -> Score:
    """Measure a behavior's precision and recall against your own labels.

    Args:
        run: A `Run`, or anything that `read` takes.
        behavior: The name of a built-in behavior or one of your own, as in `marks`.
        labels: A table, or a CSV, JSON Lines or Parquet file. It needs `label` (true, false or
            null), and `rollout_id` or `source_line`. If those are not unique, add `run_id`,
            `split`, `step`, `group_id` or `source_file`.

    Returns:
        A `Score`, with precision, recall and the rollouts on which the two disagree.

    Raises:
        RlgroupError: If there is no such behavior, or a label matches no rollout or several.

    >>> import rlgroup_frames as rf
    >>> rollouts = pl.DataFrame({"response": ["Sorry", "No"], "reward": 0})
    >>> run = rf.read(rollouts, behaviors={"apologizes": "Sorry"})
    >>> labels = run.rollouts.select("rollout_id", label=True)
    >>> rf.score(run, "apologizes", labels).figures["value"].to_list()
    [1.0, 0.5]
    """
    catalog = open_run(run)._opened.catalog
    given = _read_labels(Path(labels)) if isinstance(labels, str | os.PathLike) else labels
    rows = label_rollouts(catalog, behavior, given)
    wrong = rows.filter((pl.col("value") > 0) != pl.col("label"))
    return Score(score_labels(rows), wrong, rows["value"].null_count())


def _read_labels(path: Path) -> pl.DataFrame:
    try:
        content = path.expanduser().read_bytes()
        if path.suffix == ".parquet":
            return pl.read_parquet(content)
        if path.suffix == ".jsonl":
            return pl.read_ndjson(content, infer_schema_length=None)
        # Read as text, so that an id such as 007 keeps its zeros.
        return pl.read_csv(content, infer_schema=False)
    except (OSError, pl.exceptions.PolarsError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise RlgroupError(f"The labels in {path} cannot be read: {cause}.") from None
