"""Estimators and filter rules as data. `sql/00_presets.sql` is generated from this file."""

from dataclasses import dataclass, replace
from typing import Literal

from rlgroup_frames._errors import make_unknown_error


@dataclass(frozen=True)
class Estimator:
    """advantage = whiten(clip((reward − baseline) / (scale + epsilon)))."""

    # "loo" leaves the rollout itself out.
    baseline: Literal["mean", "loo"] = "mean"
    scale: Literal["none", "std", "loo-std", "batch-std", "mean"] = "none"
    # Whether a group's standard deviation divides by n, not by n − 1.
    population: bool = False
    epsilon: float = 0.0
    # What happens where the scale is not positive.
    at_zero: Literal["divide", "undivided", "zero"] = "divide"
    # A group of one gets 0, or keeps its reward.
    singleton: Literal["zero", "reward"] = "zero"
    # "voids": a missing reward makes its group's advantages null, or the batch's if whitened.
    # "skipped": that rollout is left out, and gets 0.
    missing: Literal["voids", "skipped"] = "voids"
    clip: float | None = None
    # Standardize over the step. "tokens" weights by length, and adds 1e-8 to the sample variance.
    # "tokens-floor" takes the population variance, at least 1e-8. "rows" adds `epsilon_rows` to the
    # sample standard deviation.
    whiten: Literal["none", "tokens", "tokens-floor", "rows"] = "none"
    epsilon_rows: float = 0.0
    # GDPO: normalize each reward component, then take the weighted sum.
    per_component: bool = False
    # Whether a rollout without response tokens gets 0, and if so before or after whitening.
    zero_empty: Literal["no", "before", "after"] = "no"

    @property
    def reads_batch(self) -> bool:
        """Whether an advantage depends on the step's other groups."""
        return self.whiten != "none" or self.scale == "batch-std"


_VERL = Estimator(singleton="reward", zero_empty="after")
_VERL_GRPO = replace(_VERL, scale="std", epsilon=1e-6)
_NEMO_GRPO = Estimator(baseline="loo", scale="loo-std", epsilon=1e-6, at_zero="undivided")
_TRL = Estimator(missing="skipped")
_TRL_GRPO = replace(_TRL, scale="std", epsilon=1e-4)
_OPENRLHF = Estimator(clip=10.0, zero_empty="before")

ESTIMATORS = {
    "verl/grpo": _VERL_GRPO,
    "verl/dr-grpo": _VERL,
    "verl/rloo": replace(_VERL, baseline="loo"),
    "verl/reinforce-baseline": replace(_VERL, whiten="tokens"),
    "verl/gdpo": replace(_VERL_GRPO, whiten="tokens", per_component=True),
    "nemo/grpo": _NEMO_GRPO,
    "nemo/grpo-population": replace(_NEMO_GRPO, population=True, epsilon=0.0),
    "nemo/grpo-mean": replace(_NEMO_GRPO, baseline="mean", scale="std"),
    "nemo/dr-grpo": Estimator(),
    "nemo/rloo": Estimator(baseline="loo"),
    "nemo/reinforce-baseline": Estimator(whiten="tokens-floor"),
    "nemo/gdpo": replace(_NEMO_GRPO, whiten="rows", per_component=True),
    "trl/grpo": _TRL_GRPO,
    "trl/grpo-batch": replace(_TRL_GRPO, scale="batch-std"),
    "trl/dr-grpo": _TRL,
    "trl/rloo": replace(_TRL, baseline="loo"),
    "trl/gdpo": replace(_TRL_GRPO, whiten="rows", epsilon_rows=1e-4, per_component=True),
    "slime/grpo": Estimator(scale="std", epsilon=1e-6),
    "skyrl/grpo": _VERL_GRPO,
    "skyrl/dr-grpo": _VERL,
    "skyrl/rloo": replace(_VERL, baseline="loo", singleton="zero"),
    "skyrl/maxrl": replace(_VERL, scale="mean", epsilon=1e-6),
    "openrlhf/grpo": replace(_OPENRLHF, scale="std", epsilon=1e-9),
    "openrlhf/dr-grpo": _OPENRLHF,
    "openrlhf/rloo": replace(_OPENRLHF, baseline="loo"),
    "openrlhf/reinforce-baseline": replace(_OPENRLHF, whiten="tokens-floor"),
    "prime-rl/grpo": Estimator(),
    "prime-rl/maxrl": Estimator(scale="mean", at_zero="zero"),
    # What a trainer that calls `numpy.std` computes.
    "numpy/grpo": Estimator(scale="std", population=True, epsilon=1e-8),
    "art/grpo": Estimator(scale="std", population=True, epsilon=1e-6),
    "rllm/grpo": Estimator(scale="std", population=True, epsilon=1e-6, singleton="reward"),
    "areal/grpo": Estimator(scale="std", epsilon=1e-5),
    "roll/grpo": Estimator(scale="std", epsilon=1e-6),
    "tinker/grpo": Estimator(),
    "open-instruct/centered": Estimator(),
}


@dataclass(frozen=True)
class Rule:
    """Which groups a dynamic-sampling filter keeps."""

    # "varies": not flat. "loo-varies": per rollout, the others are not flat. "population-std",
    # "sample-std" and "spread" exceed the threshold. "mean": strictly inside the bounds.
    test: Literal["varies", "loo-varies", "population-std", "sample-std", "spread", "mean"]
    keeps_singleton: bool = False
    keeps_missing: bool = False
    keeps_interior: bool = False


RULES = {
    "dapo": Rule("varies", keeps_singleton=True),
    "std-threshold": Rule("population-std", keeps_singleton=True),
    "keep-interior": Rule("varies", keeps_singleton=True, keeps_interior=True),
    "verl-v1": Rule("varies", keeps_singleton=True, keeps_missing=True),
    "nemo": Rule("loo-varies"),
    "nemo-mean": Rule("varies"),
    "slime": Rule("sample-std"),
    "openrlhf": Rule("mean"),
    "skyrl": Rule("varies"),
    "skyrl-zero-variance": Rule("spread", keeps_singleton=True),
}


def get_estimator(name: str) -> Estimator:
    if name not in ESTIMATORS:
        raise make_unknown_error("estimator", name, ESTIMATORS)
    return ESTIMATORS[name]
