"""Look up single groups, with their text, advantages and calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._queries.grades import read_remarks
from rlgroup_frames._queries.turns import Line, find_shared_turns, list_lines
from rlgroup_frames._secrets import mask_column
from rlgroup_frames._transforms.frames import GROUP_KEY, IDENTITY, PLACE
from rlgroup_frames._words import find_shared_start, list_some
from rlgroup_frames.schema import DECLARED

Row = dict[str, Any]
_ROLLOUT = ["run_id", "rollout_id"]
# A rollout without a group id is its own group, identified by its file and line.
_LONE_PLACE = pl.when(pl.col("group_id").is_null()).then(pl.concat_str(PLACE, separator=":"))
_MOST_WORDS = 200
_CALL = ["run_id", "rollout_id", "attempt_id", "seq"]


@dataclass
class LoadedGroup:
    facts: Row
    # Rows of `rollouts`, with `advantage` and a list of `calls`.
    rollouts: list[Row]

    @cached_property
    def prompts(self) -> list[str]:
        """The distinct prompts of its rollouts."""
        return list(dict.fromkeys(row["prompt"] for row in self.rollouts if row["prompt"]))

    @cached_property
    def opening(self) -> str:
        """The whole lines that all its prompts begin with. With one prompt, that is all of it."""
        start = find_shared_start(self.prompts)
        return start if len(self.prompts) == 1 else start[: start.rfind("\n") + 1]

    def choose(self, cited: Sequence[str], most: int | None) -> list[int]:
        """The indexes of the siblings to show, with the `cited` ones first.

        If not all fit, those whose rewards are furthest from the first one's are chosen.
        """
        rows = self.rollouts
        places = sorted(range(len(rows)), key=lambda n: rows[n]["rollout_id"] not in cited)
        if most is None or len(places) <= most:
            return places
        rewards = [row["reward"] or 0 for row in rows]
        first = rewards[places[0]]
        rest = sorted(
            places[1:], key=lambda n: (rows[n]["rollout_id"] not in cited, -abs(rewards[n] - first))
        )
        return [places[0], *rest][:most]

    def is_long(self) -> bool:
        """Whether its siblings need wide columns."""
        return any(self.lines) or any(len(row["response"] or "") > 400 for row in self.rollouts)

    @cached_property
    def lines(self) -> list[list[Line]]:
        """For each rollout, its turns after those that all siblings share."""
        return [lines[len(self.shared) :] for lines in map(list_lines, self.rollouts)]

    @cached_property
    def remarks(self) -> list[dict[str, str]]:
        """For each rollout, what a judge or the harness wrote about it."""
        return read_remarks(self.rollouts)

    @cached_property
    def shared(self) -> list[Line]:
        """The first turns, as far as all siblings have the same prompt and turns."""
        if len(self.prompts) > 1:
            return []
        return find_shared_turns([list_lines(row) for row in self.rollouts])


def find(data: Catalog, group_id: str | None, **where: str | int | None) -> Row:
    """Find a group by its id, an id prefix, a rollout's id or line, or words of its prompt.

    Without `group_id` it gives the first mixed group. `where` filters on column values first.
    """
    groups = data.frame("group_facts")
    for name, value in where.items():
        if value is not None:
            known = groups[name].drop_nulls().unique(maintain_order=True)
            groups = groups.filter(pl.col(name) == value)
            if groups.is_empty():
                hint = f"There are: {list_some(known, 12)}."
                if known.is_empty():
                    hint = f"The log names none. If a field does, audit with --column {name}=FIELD."
                raise RlgroupError(f"No group has the {name} {value}. {hint}")
    if group_id is None:
        return groups.sort(pl.col("signal") != "mixed", maintain_order=True).row(0, named=True)
    named = groups.filter(pl.col("group_id") == group_id)
    if named.is_empty():
        rows = data.scan("rollouts", groups["step"]).filter(_is_rollout(group_id))
        named = _select_groups(groups, rows.select(*GROUP_KEY, *PLACE).collect())
    if named.is_empty():
        named = groups.filter(pl.col("group_id").str.starts_with(group_id))
    if named.is_empty():
        return _find_by_prompt(data, groups, group_id)
    for name in GROUP_KEY:
        if len(values := named[name].unique(maintain_order=True)) > 1:
            raise RlgroupError(
                f"{group_id!r} fits several groups. Choose its {name}: {list_some(values, 12)}."
            )
    return named.row(0, named=True)


def _is_rollout(name: str) -> pl.Expr:
    """Match a rollout's id, or its place in the log as it is printed: `…/1.jsonl:17`."""
    has_id = pl.col("rollout_id") == name
    if not (place := re.fullmatch(r"…?/?(.+):([0-9]{1,18})", name)):
        return has_id
    in_file = ("/" + pl.col("source_file")).str.ends_with(f"/{place[1]}")
    return has_id | (in_file & (pl.col("source_line") == int(place[2])))


def _find_by_prompt(data: Catalog, groups: pl.DataFrame, words: str) -> Row:
    """The first group with this task id, or with these words in its prompt, and the `others`."""
    found = groups.filter(pl.col("task_id") == words)
    if found.is_empty() and words.strip():
        pattern = "(?i)" + r"\s+".join(map(pl.escape_regex, words.split()[:_MOST_WORDS]))
        rows = data.scan("rollouts", groups["step"]).filter(pl.col("prompt").str.contains(pattern))
        found = _select_groups(groups, rows.select(*GROUP_KEY, *PLACE).collect(engine="streaming"))
    if found.is_empty():
        some = list_some(groups["group_id"].drop_nulls().unique(maintain_order=True))
        raise RlgroupError(
            f"No group or rollout is named {words!r}, and no prompt has those words. The groups "
            f"include: {some}."
        )
    found = found.sort("run_id", "step", maintain_order=True)
    return found.row(0, named=True) | {"others": found.slice(1)}


def find_containing(data: Catalog, example: Row) -> Row | None:
    """The group that contains a finding's example."""
    if example["group_id"] is None and example["rollout_id"] is None:
        return None
    if example["group_id"] is not None:
        found = data["group_facts"].filter(_equals_row(example, GROUP_KEY)).collect()
    else:
        rows = data.scan("rollouts", [example["step"]]).filter(_equals_row(example, _ROLLOUT))
        groups = data["group_facts"].filter(_equals_row(example, ["step"])).collect()
        found = _select_groups(groups, rows.select(*GROUP_KEY, *PLACE).collect())
    return found.row(0, named=True) if len(found) else None


def load(data: Catalog, wanted: Sequence[Row]) -> list[LoadedGroup]:
    """Several groups, in one pass over the files that hold them."""
    if not wanted:
        return []
    steps = [facts["step"] for facts in wanted]
    key = [*GROUP_KEY, "_place"]
    schema = {name: DECLARED["rollouts"].schema[name] for name in [*GROUP_KEY, *PLACE]}
    members = pl.LazyFrame(
        [[facts[name] for name in schema] for facts in wanted], schema, orient="row"
    )
    members = members.with_row_index("_member").select("_member", *GROUP_KEY, _place=_LONE_PLACE)
    rows, advantages = (
        data.scan(table, steps)
        .filter(pl.col("step").is_in(pl.Series(steps, dtype=pl.Int64).implode(), nulls_equal=True))
        .with_columns(_place=_LONE_PLACE)
        for table in ("rollouts", "advantages")
    )
    rows = rows.join(members, key, nulls_equal=True, maintain_order="left")
    advantages = advantages.join(members, key, "semi", nulls_equal=True)
    advantages = advantages.select(*IDENTITY, "advantage").unique(IDENTITY)
    found = rows.drop("_place").join(advantages, IDENTITY, "left", maintain_order="left").collect()
    # Responses are masked only when shown, because masking shifts the offsets of messages.
    found = found.with_columns(mask_column(pl.col("prompt")))
    calls, by_member = _load_calls(data, found, steps), found.rows_by_key("_member", named=True)
    for row in (row for own in by_member.values() for row in own):
        row["calls"] = calls.get((row["run_id"], row["rollout_id"]), [])
    return [LoadedGroup(facts, by_member.get(n, [])) for n, facts in enumerate(wanted)]


def add_marks(data: Catalog, group: LoadedGroup) -> LoadedGroup:
    """Give each rollout its `behaviors`: the rows of `marks` that show one."""
    ids = pl.Series([row["rollout_id"] for row in group.rollouts], dtype=pl.String)
    marks = data.scan("marks", [group.facts["step"]])
    shown = marks.filter(pl.col("rollout_id").is_in(ids.implode()), pl.col("value") > 0)
    by_rollout = shown.collect().rows_by_key(IDENTITY, named=True)
    for row in group.rollouts:
        row["behaviors"] = by_rollout.get(tuple(row[name] for name in IDENTITY), [])
        quotes = [mark["quote"] for mark in row["behaviors"] if mark["quote"]]
        row["marks"] = [*row.get("marks", []), *quotes]
    return group


def _load_calls(data: Catalog, rows: pl.DataFrame, steps: list[int | None]) -> dict[Any, list[Row]]:
    if not data.files("requests"):
        return {}
    ours = pl.col("rollout_id").is_in(rows["rollout_id"].implode())
    survivors = data.scan("triplets", steps).filter(ours).select(*_CALL, "trainable").unique(_CALL)
    calls = data.scan("requests", steps).filter(ours).join(survivors, _CALL, "left").sort(_CALL)
    return calls.collect().rows_by_key(_CALL[:2], named=True)


def _equals_row(row: Row, names: list[str]) -> pl.Expr:
    return pl.all_horizontal(pl.col(name).eq_missing(pl.lit(row[name])) for name in names)


def _select_groups(groups: pl.DataFrame, rollouts: pl.DataFrame) -> pl.DataFrame:
    first, second = (frame.with_columns(_place=_LONE_PLACE) for frame in (groups, rollouts))
    return first.join(second, [*GROUP_KEY, "_place"], "semi", nulls_equal=True)
