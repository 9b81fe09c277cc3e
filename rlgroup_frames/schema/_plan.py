"""A run's plan: what is decided once, from a sample, and holds for all its partitions."""

from typing import Literal

import msgspec

WeightsAre = Literal["declared", "inferred", "assumed"]


class Fit(msgspec.Struct, frozen=True):
    """A hypothesis about how the trainer computed and logged its advantages."""

    estimator: str
    # The trainer's reward divided by ours. Inferred weights are known only up to this factor.
    scale: float = 1.0
    # The components' weights, for estimators that normalize each component separately.
    weights: dict[str, float] | None = None
    # The largest rounding error of a logged advantage.
    rounding: float = 0.0
    # The largest rounding error of a logged reward.
    reward_rounding: float = 0.0
    bfloat16: bool = False


class Found(msgspec.Struct, frozen=True):
    """The fit that best explains a sample of logged advantages."""

    fit: Fit
    # Other presets that explain the sample as well.
    ties: list[str]
    # The share of the sample's mixed groups that the fit explains.
    share: float


class Grading(msgspec.Struct, frozen=True):
    """How one data source's answers are read."""

    form: str | None = None
    # The grader accepted an answer if its outcome is at least `accepted_from`, and rejected it if
    # that is at most `rejected_up_to`. None for a continuous reward, as with a length penalty.
    accepted_from: float | None = None
    rejected_up_to: float | None = None
    # The aspects of spelling, such as case, that the task requires and the grader enforces.
    minds: tuple[str, ...] = ()


class LengthCap(msgspec.Struct, frozen=True):
    measure: str
    # The limits, each with the lowest and highest length that counts as having hit it. There are
    # several if sources have their own, or the limit was changed.
    limits: list[tuple[int, int, int]]

    def in_words(self) -> str:
        return f"{' and '.join(f'{limit:,}' for limit, _, _ in self.limits)} {self.measure}"


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """All that a partition needs to know of its run. If it changes, the tables are rebuilt."""

    group_by: str
    components: list[str]
    weights: dict[str, float] = {}
    # Whether a component that gave no value counts as 0, so long as another gave one.
    skips_missing_components: bool = False
    # The component that says whether the task was solved.
    outcome: str | None = None
    success_threshold: float = 1.0
    # The data sources whose reward scale does not suit that threshold.
    unfit_sources: list[str | None] = []
    estimator: str = "verl/grpo"
    fit: Fit | None = None
    # By data source. Empty for a run without text.
    gradings: dict[str, Grading] = {}
    length_cap: LengthCap | None = None
    # Whether many prompts are in another script than Latin.
    asks_without_latin: bool = False
    has_calls: bool = False
    # Whether its logs are so small that `tokens` holds every rollout.
    has_few_tokens: bool = False
    # For event logs: whether each group's rollouts were created in a row. None until known.
    created_in_groups: bool | None = None
    # The share of groups that phrases are counted in.
    sample_rate: float = 1.0

    def leading_components(self, most: int) -> list[str]:
        """The first few components, with the outcome ahead of the others."""
        return sorted(self.components, key=lambda name: name != self.outcome)[:most]


class Decisions(msgspec.Struct, frozen=True):
    """A run's plan, and how it was reached."""

    plan: Plan
    weights_are: WeightsAre | None
    found: Found | None
    # Whether the log holds only some rollouts of each group.
    sampled: bool = False
    # For each missing column, an unrecognized field that may hold it.
    suggested: dict[str, str] = {}
