"""What a sample of a home-made log says about its groups: their key, and whether they are whole."""

import re

import polars as pl

from rlgroup_frames._engine.parts import Parts
from rlgroup_frames._formats.nested import flattened, json_object
from rlgroup_frames._formats.values import identifier
from rlgroup_frames._io.records import Record

_ID = re.compile(r"(^|[_.])(u?u?id|idx|index|key|hash|number|no)$|[a-z](Id|Index)$")
_NAMES_A_TASK = re.compile(
    r"item|problem|question|prompt|task|example|instance|request|query|group|data|doc|uid"
    r"|^(id|idx|index)$",
    re.IGNORECASE,
)
# These count within a group, or name something far larger than one.
_NAMES_NO_TASK = re.compile(
    r"sample_(idx|index|n)|rollout|gen|output|completion|response|trial|attempt|repeat|epoch|seed"
    r"|rank|worker|gpu|turn|step|batch|run|model",
    re.IGNORECASE,
)
_NAMES_A_SIZE = [
    "group_size",
    "num_generations",
    "n_generations",
    "rollout_n",
    "n_samples_per_prompt",
]
# The share of rollouts that lie in groups of one size, for the groups to count as even.
_EVEN = 0.9
MOST_ROWS = 4000


def extras_of(rows: pl.DataFrame, parts: Parts) -> list[Record]:
    """Each rollout's `extra`, with nested fields under dotted names."""
    texts = parts.text("extra", rows["about_row"])
    return [flattened(json_object(text) or {}) if text else {} for text in texts]


def logged_fields(records: list[Record]) -> dict[str, pl.Series]:
    """Those fields of `extra` that could name a task or the size of a group."""
    first = records[0] if records else {}
    wanted = [n for n in first if _ID.search(n) or n in _NAMES_A_SIZE]
    return {
        name: pl.Series([identifier(record.get(name)) for record in records], dtype=pl.String)
        for name in wanted
    }


def better_key(rows: pl.DataFrame, fields: dict[str, pl.Series]) -> str | None:
    """A field that gives more even groups than the present ones, and agrees with them."""
    present, step = rows["group_number"], rows["step_number"]
    if rows["logged_group_id"].count() or not fields:
        return None
    needed = max(_EVEN, _evenness(present, step) + 1e-9)
    is_scattered = present.n_unique() > _EVEN * len(rows)
    ranked = []
    for name, values in fields.items():
        if not _ID.search(name) or _NAMES_NO_TASK.search(name) or values.null_count():
            continue
        groups = pl.DataFrame([step, values.alias("key")]).to_struct().rank("dense")
        witness = rows["reference_key"] if is_scattered else present
        agrees = pl.DataFrame([groups, witness]).n_unique() == groups.n_unique()
        names_a_task = bool(_NAMES_A_TASK.search(name))
        if agrees and _evenness(groups, step) >= needed and (names_a_task or not is_scattered):
            ranked.append((names_a_task, groups.n_unique(), name))
    return max(ranked)[2] if ranked else None


def is_sampled(rows: pl.DataFrame, fields: dict[str, pl.Series], explained: float) -> bool:
    """Whether siblings are missing. `explained` is the share of groups that an estimator fits."""
    size = pl.len().over("group_number")
    for name in (name for name in _NAMES_A_SIZE if name in fields):
        stated = pl.lit(fields[name].cast(pl.Int64, strict=False))
        if (rows.select((size < stated).mean()).item() or 0) > 0.5:
            return True
    if explained >= 0.5 or not rows["logged_advantage"].count():
        return False
    # A whole group of equal rewards has no advantage. With a baseline that is shared or mixed up
    # it may have one, but then the step's advantages still cancel.
    advantage, reward = pl.col("logged_advantage"), pl.col("reward")
    groups = rows.group_by("group_number").agg(
        flat=reward.min() == reward.max(), pushed=advantage.abs().max() > 0.01
    )
    steps = rows.group_by("step_number").agg(
        cancels=advantage.sum().abs() <= 0.01 * advantage.abs().sum()
    )
    pushed = groups.filter("flat", "pushed").height
    often = pushed >= max(0.2 * len(groups), 0.3 * groups.filter("flat").height)
    return often and steps.select(pl.mean("cancels")).item() < 0.5


def _evenness(groups: pl.Series, step: pl.Series) -> float:
    """The share of rollouts in groups of the usual size. 0 for lone rollouts, or a group a step."""
    sizes = groups.alias("group").value_counts()["count"]
    usual = int(sizes.mode().max())  # type: ignore[arg-type]
    if usual == 1 or len(sizes) <= step.n_unique():
        return 0
    return int((sizes == usual).sum()) * usual / len(groups)
