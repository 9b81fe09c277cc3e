"""What a trainer's own summary says of a run, as a store keeps it."""

from bisect import bisect_left

import msgspec
from msgspec.structs import replace


class Figure(msgspec.Struct, frozen=True, array_like=True):
    """A mean that the trainer reported: of `reward`, `truncated` or a reward component."""

    step: int | None
    name: str
    value: float


class Evaluation(msgspec.Struct, frozen=True, array_like=True):
    """An evaluation during training."""

    step: int
    prompts: int
    # By reward component.
    means: dict[str, float]
    # Whether the trainer had just logged that step's training.
    follows_log: bool


class Summary(msgspec.Struct, frozen=True):
    path: str
    figures: list[Figure]
    # Whether a figure covers one batch alone, and not all batches since the previous figure.
    per_step: bool = True
    # In the order of their steps.
    evaluations: list[Evaluation] = []
    # The step at which it was saved, and the steps between evaluations, if training goes on.
    schedule: tuple[int, int] | None = None
    # For a URL: the version that was read, so that it is not fetched again.
    stamp: str = ""

    def evaluation_at(self, step: int) -> Evaluation | None:
        """The evaluation in this step, if there is one.

        The trainer saves its summary only with a checkpoint, so later evaluations are predicted
        from the schedule.
        """
        if self.schedule and step > self.schedule[0] and step % self.schedule[1] == 0:
            return replace(self.evaluations[-1], step=step, means={})
        place = bisect_left(self.evaluations, step, key=lambda evaluation: evaluation.step)
        return next((e for e in self.evaluations[place : place + 1] if e.step == step), None)
