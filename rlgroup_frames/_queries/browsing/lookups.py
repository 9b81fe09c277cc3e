"""Load single rollouts, groups and prompts, by ids that stay valid after another audit."""

from collections.abc import Mapping
from hashlib import md5
from typing import Any

import polars as pl

from rlgroup_frames._formats.messages import decode_spans
from rlgroup_frames._formats.nested import flatten, parse_object
from rlgroup_frames._measures.causes.loading import GAP, mask_tokens
from rlgroup_frames._queries.browsing.filters import Filter, Where
from rlgroup_frames._queries.browsing.snapshot import ROWS_PER_FILE, Snapshot
from rlgroup_frames._queries.groups import LoadedGroup, Row
from rlgroup_frames._queries.turns import Line
from rlgroup_frames._secrets import MASK, mask_nested, mask_secrets
from rlgroup_frames._transforms.frames import IDENTITY

# An id is a hash of these columns, so it contains no log text. It is unique within a step.
_NAMED_BY = {
    "group": ["run_id", "split", "group_id"],
    "rollout": ["run_id", "split", "logged_group_id", "rollout_id", "prompt_key", "response_key"],
}
_ID_CHARS = 16
_CALL = "run_id, rollout_id, attempt_id, seq"


def make_id(kind: str, row: Mapping[str, Any]) -> str:
    """The id of a row's `group` or `rollout`."""
    text = "\x1f".join(row[name] or "" for name in _NAMED_BY[kind])
    return md5(text.encode(), usedforsecurity=False).hexdigest()[:_ID_CHARS]


def find_places(snapshot: Snapshot, kind: str, name: str, step: int | None) -> list[int]:
    """The `_place` of each rollout with that id, in log order."""
    parts = ", ".join(f"coalesce({column}, '')" for column in _NAMED_BY[kind])
    found = snapshot.fetch(
        f"""select _place from rollouts
        where {"step is not distinct from" if step is None else "step ="} $step
            and left(md5(concat_ws(chr(31), {parts})), {_ID_CHARS}) = $name
        order by _place""",
        step=step,
        name=name,
    )
    return found.to_series().to_list()


def load_rollouts(snapshot: Snapshot, places: list[int]) -> list[Row]:
    """Whole rows with their advantage, answer, marks and calls, as `rollouts.html` needs them."""
    if not places:
        return []
    files, numbers = zip(*(divmod(place, ROWS_PER_FILE) for place in places), strict=True)
    # Lists of plain numbers let DuckDB skip the other files and row groups.
    tests = {"_file": files, "_row": numbers, "_place": places}
    where = " and ".join(f"{n} in ({', '.join(map(str, set(v)))})" for n, v in tests.items())
    found = snapshot.fetch(f"from rollouts join _figures using (_place) where {where}")
    by_place = found.rows_by_key("_place", named=True, include_key=True, unique=True)
    rows = [by_place[place] for place in places]
    answers, marks = (_load_related(snapshot, table, rows) for table in ("answers", "marks"))
    calls = snapshot.fetch(
        f"""select distinct on ({_CALL}) requests.*, trainable
        from requests left join triplets using ({_CALL})
        where requests.rollout_id in (select unnest($ids)) order by {_CALL}""",
        ids=found["rollout_id"].to_list(),
    ).rows_by_key(["run_id", "rollout_id"], named=True)
    for row in rows:
        key = tuple(row[name] for name in IDENTITY)
        row["prompt_lines"] = _split_prompt(row)
        row["prompt"] = row["prompt"] and mask_secrets(row["prompt"])
        row["answer"] = answers[key][0]["answer"] if key in answers else None
        row["behaviors"] = [mark for mark in marks.get(key, []) if (mark["value"] or 0) > 0]
        row["marks"] = [mark["quote"] for mark in row["behaviors"] if mark["quote"]]
        row["calls"] = calls.get((row["run_id"], row["rollout_id"]), [])
    return rows


def load_group(snapshot: Snapshot, places: list[int]) -> LoadedGroup:
    rows = load_rollouts(snapshot, places)
    references = {row["reference"] for row in rows} - {None}
    return LoadedGroup(rows[0] | {"n_references": len(references)}, rows)


def load_tokens(snapshot: Snapshot, row: Row) -> pl.DataFrame:
    """A rollout's rows of `tokens`, masked and with their `gap`."""
    tokens = snapshot.fetch(
        f"""from tokens where {" and ".join(f"{name} = ${name}" for name in IDENTITY)}
        order by turn, position""",
        **{name: row[name] for name in IDENTITY},
    )
    return mask_tokens(tokens.with_columns(rollout=0)).with_columns(gap=GAP)


def list_fields(row: Row) -> dict[str, Any]:
    """A rollout's other logged fields, masked by value and by name (such as `password`)."""
    masked = parse_object(mask_secrets(row["extra"] or "{}"))
    if masked is None:  # a mask has replaced a number, or the end of a string
        return dict.fromkeys(flatten(parse_object(row["extra"]) or {}, depth=3), MASK)
    fields: dict[str, Any] = mask_nested(flatten(masked, depth=3))
    return fields


def list_prompt_groups(snapshot: Snapshot, prompt: Filter) -> pl.DataFrame:
    """Each group that was sampled from a prompt, in any run."""
    where = Where(snapshot, prompt)
    finite = "filter (isfinite(reward))"
    return snapshot.fetch(
        f"""select run_id, split, step, group_id, min(_place) as _place, count(*) as n_rollouts,
            avg(reward) {finite} as reward, min(reward) {finite} as lowest,
            max(reward) {finite} as highest, avg(matches_reference::int) as right_share,
            avg(response_chars) as length
        from rollouts r join _figures using (_place) where {where.text}
        group by all order by run_id, step, split, _place""",
        **where.values,
    )


def _split_prompt(row: Row) -> list[Line]:
    """The prompt's messages, if several, so that a long system message cannot hide the question."""
    text, spans = row["prompt"], decode_spans(row["message_spans"] or "[]")
    lines = [
        Line(
            0, f"{span.role or 'message'} · prompt", mask_secrets(text[span.start :][: span.length])
        )
        for span in spans
        if text and span.column == "prompt"
    ]
    return lines if len(lines) > 1 else []


def _load_related(snapshot: Snapshot, table: str, rows: list[Row]) -> dict[Any, list[Row]]:
    ids = [row["rollout_id"] for row in rows]
    found = snapshot.fetch(f"from {table} where rollout_id in (select unnest($ids))", ids=ids)
    return found.rows_by_key(IDENTITY, named=True)
