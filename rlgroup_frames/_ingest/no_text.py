"""Under `no_text`, hash ids and labels that are really text, such as a prompt used as an id."""

import polars as pl

from rlgroup_frames._formats.values import ID, hash_text, hash_texts
from rlgroup_frames.schema._made_up_ids import ENDING

# The ids that we generate hold only a file name and a line number, so they stay.
_ID = rf"^{ID}$|{ENDING}"
_WORD = r"[A-Za-z0-9_./:=-]{1,16}"
_LABEL = rf"^{ID}$|^{_WORD}( {_WORD}){{0,2}}$"
_IDS = ["rollout_id", "task_id", "logged_group_id", "attempt_id"]
_IDS += ["prompt_key", "response_key", "reference_key"]
_KEPT = dict.fromkeys(_IDS, _ID)
_KEPT |= dict.fromkeys(["run_id", "data_source", "logged_split", "finish_reason"], _LABEL)
# A task id is a number, or has both letters and digits. One word, or 12-7, may be the task's text.
_TASK_ID = r"^\d+$|[A-Za-z].*\d|\d.*[A-Za-z]"
_PLAIN_WORD = r"^[A-Za-z.:-]+$"


def hash_text_in_ids(rows: pl.DataFrame) -> pl.DataFrame:
    """Each value is judged by itself, so equal values stay equal, and groups stay as they are."""
    for name in _KEPT.keys() & set(rows.columns):
        values = rows[name].drop_nulls().unique()
        is_text = ~values.str.contains(_KEPT[name])
        if name in ("task_id", "logged_group_id"):
            is_text |= values.str.contains(_PLAIN_WORD) | _is_a_prompt(values, rows)
        if name == "task_id":
            is_text |= ~values.str.contains(_TASK_ID)
        if len(texts := values.filter(is_text)):
            rows = rows.with_columns(rows[name].replace(texts, list(map(hash_texts, texts))))
    return rows


def _is_a_prompt(values: pl.Series, rows: pl.DataFrame) -> pl.Series:
    keys = pl.Series(list(map(hash_text, values)), dtype=pl.String)
    return keys.is_in(rows["prompt_key"].drop_nulls().implode())
