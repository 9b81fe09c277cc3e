"""Under `no_text`, put digests where a log has text in place of an id or a label."""

import polars as pl

from rlgroup_frames._formats.values import ID, digested
from rlgroup_frames.schema._made_up_ids import ENDING

# The ids that we make up end in a line number, and hold only a file's name.
_ID = rf"^{ID}$|{ENDING}"
_WORD = r"[A-Za-z0-9_./:=-]{1,16}"
_LABEL = rf"^{ID}$|^{_WORD}( {_WORD}){{0,2}}$"
_IDS = ["rollout_id", "task_id", "logged_group_id", "attempt_id"]
_IDS += ["prompt_key", "response_key", "reference_key"]
_KEPT = dict.fromkeys(_IDS, _ID)
_KEPT |= dict.fromkeys(["run_id", "data_source", "logged_split", "finish_reason"], _LABEL)


def without_prose(rows: pl.DataFrame) -> pl.DataFrame:
    """Each value is judged by itself, so equal values stay equal, and groups stay as they are."""
    for name in _KEPT.keys() & set(rows.columns):
        values = rows[name].drop_nulls().unique()
        if len(prose := values.filter(~values.str.contains(_KEPT[name]))):
            rows = rows.with_columns(rows[name].replace(prose, list(map(digested, prose))))
    return rows
