"""The metrics that are cheap enough to compute inside a training step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

Row = dict[str, Any]
Figures = dict[str, float]

CUT_OFF = "rlgroup/cut_off"
# Mismatch is measured on evenly spaced rollouts, with about this many tokens in all.
_SAMPLED_TOKENS = 50_000
# A larger difference of log-probabilities would overflow a logger's float32.
_LARGEST_GAP = 80.0


def measure_batch(rows: Sequence[Row]) -> Figures:
    """All metrics of a batch that holds whole groups."""
    last_turns = {row["rollout_id"]: row for row in rows}.values()
    groups = defaultdict[str, list[float | None]](list)
    for row in last_turns:
        if row["group_id"] is not None:
            groups[row["group_id"]].append(row["reward"])
    figures = measure_flat_groups(groups.values()) | measure_mismatch(rows)
    if endings := [row["finish_reason"] for row in last_turns if row["finish_reason"]]:
        figures[CUT_OFF] = endings.count("length") / len(endings)
    return figures


def measure_flat_groups(groups: Iterable[Sequence[float | None]]) -> Figures:
    """The share of flat groups, among those with two or more finite rewards."""
    finite = ([r for r in group if r is not None and math.isfinite(r)] for group in groups)
    flat = [max(g) - min(g) <= 1e-6 * max(1, *map(abs, g)) for g in finite if len(g) > 1]
    return {"rlgroup/flat_groups": fmean(flat)} if flat else {}


def measure_mismatch(rows: Sequence[Row]) -> Figures:
    """How far the trainer's log-probabilities are from the sampler's, on the loss tokens."""
    scored = [row for row in rows if row.get("sampler_logprobs") and row.get("trainer_logprobs")]
    stride = 1 + sum(len(row["loss_mask"]) for row in scored) // _SAMPLED_TOKENS
    gaps = [
        trainer - sampler
        for row in scored[::stride]
        for sampler, trainer, in_loss in zip(
            row["sampler_logprobs"], row["trainer_logprobs"], row["loss_mask"], strict=False
        )
        if in_loss and math.isfinite(trainer - sampler)
    ]
    if not gaps:
        return {}
    return {
        "rlgroup/mismatch_k3": fmean(math.expm1(min(gap, _LARGEST_GAP)) - gap for gap in gaps),
        "rlgroup/mismatch_mean_abs": fmean(map(abs, gaps)),
    }
