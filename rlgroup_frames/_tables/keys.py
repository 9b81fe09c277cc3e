"""Infer from a sample of a user's own log what identifies a group, and whether groups are whole."""

import re

import polars as pl

from rlgroup_frames._engine.parts import Parts
from rlgroup_frames._formats.nested import flatten, parse_object
from rlgroup_frames._formats.values import to_id
from rlgroup_frames._io.records import Record

_ID = re.compile(r"(^|[_.])(u?u?id|idx|index|key|hash|number|no)$|[a-z](Id|Index)$")
_NAMES_A_TASK = re.compile(
    r"item|problem|question|prompt|task|example|instance|request|query|group|data|doc|uid"
    r"|^(id|idx|index)$",
    re.IGNORECASE,
)
# Such fields number the rollouts within a group, or identify something larger than a group.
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
# Groups count as even if this share of the rollouts is in groups of the same size.
_EVEN = 0.9
_FEWEST_CENTERED = 4
MOST_ROWS = 4000


def read_extras(rows: pl.DataFrame, parts: Parts) -> list[Record]:
    """Each rollout's `extra`, with nested fields under dotted names."""
    texts = parts.text("extra", rows["about_row"])
    return [flatten(parse_object(text) or {}) if text else {} for text in texts]


def collect_id_fields(records: list[Record]) -> dict[str, pl.Series]:
    """Those fields of `extra` that could name a task or the size of a group."""
    first = records[0] if records else {}
    wanted = [n for n in first if _ID.search(n) or n in _NAMES_A_SIZE]
    return {
        name: pl.Series([to_id(record.get(name)) for record in records], dtype=pl.String)
        for name in wanted
    }


def find_better_key(rows: pl.DataFrame, fields: dict[str, pl.Series]) -> str | None:
    """A field that gives more evenly sized groups than the current key, and is consistent."""
    present, step = rows["group_number"], rows["step_number"]
    if rows["logged_group_id"].count() or not fields:
        return None
    needed = max(_EVEN, _measure_evenness(present, step) + 1e-9)
    is_scattered = present.n_unique() > _EVEN * len(rows)
    ranked = []
    for name, values in fields.items():
        if not _ID.search(name) or _NAMES_NO_TASK.search(name) or values.null_count():
            continue
        groups = pl.DataFrame([step, values.alias("key")]).to_struct().rank("dense")
        witness = rows["reference_key"] if is_scattered else present
        agrees = pl.DataFrame([groups, witness]).n_unique() == groups.n_unique()
        names_a_task = bool(_NAMES_A_TASK.search(name))
        if (
            agrees
            and _measure_evenness(groups, step) >= needed
            and (names_a_task or not is_scattered or _centers_advantages(rows, groups))
        ):
            ranked.append((names_a_task, groups.n_unique(), name))
    return max(ranked)[2] if ranked else None


def _centers_advantages(rows: pl.DataFrame, groups: pl.Series) -> bool:
    """Whether the logged advantages add up to 0 in each of these groups, as they do in GRPO."""
    logged = pl.col("logged_advantage")
    sums = rows.group_by(groups.alias("key")).agg(net=logged.sum().abs(), gross=logged.abs().sum())
    active = sums.filter(pl.col("gross") > 0.01)
    is_centered = active["net"] < 0.01 * active["gross"]
    return len(active) >= _FEWEST_CENTERED and is_centered.sum() >= _EVEN * len(active)


def is_sampled(rows: pl.DataFrame, fields: dict[str, pl.Series], explained: float) -> bool:
    """Whether the log holds only some rollouts of each group.

    `explained` is the share of groups whose logged advantages an estimator reproduces.
    """
    size = pl.len().over("group_number")
    for name in (name for name in _NAMES_A_SIZE if name in fields):
        stated = pl.lit(fields[name].cast(pl.Int64, strict=False))
        if (rows.select((size < stated).mean()).item() or 0) > 0.5:
            return True
    if explained >= 0.5 or not rows["logged_advantage"].count():
        return False
    # A flat group has nonzero advantages if some siblings are missing. A wrong baseline causes that
    # too, but then the step's advantages still sum to 0.
    advantage, reward = pl.col("logged_advantage"), pl.col("reward")
    groups = rows.group_by("group_number").agg(
        flat=reward.min() == reward.max(), nonzero=advantage.abs().max() > 0.01
    )
    steps = rows.group_by("step_number").agg(
        cancels=advantage.sum().abs() <= 0.01 * advantage.abs().sum()
    )
    nonzero = groups.filter("flat", "nonzero").height
    often = nonzero >= max(0.2 * len(groups), 0.3 * groups.filter("flat").height)
    return often and steps.select(pl.mean("cancels")).item() < 0.5


def _measure_evenness(groups: pl.Series, step: pl.Series) -> float:
    """The share of rollouts in groups of the usual size.

    It is 0 if that size is 1, or if there is only one group per step.
    """
    sizes = groups.alias("group").value_counts()["count"]
    usual = int(sizes.mode().max())  # type: ignore[arg-type]
    if usual == 1 or len(sizes) <= step.n_unique():
        return 0
    return int((sizes == usual).sum()) * usual / len(groups)
