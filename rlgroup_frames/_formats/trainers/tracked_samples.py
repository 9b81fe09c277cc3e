"""The few rollouts that verl and OpenRLHF send to W&B or MLflow. Their groups are incomplete."""

import re
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import PurePath
from typing import ClassVar

from msgspec.structs import replace

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.messages import to_text
from rlgroup_frames._formats.values import BadRecord, to_integer
from rlgroup_frames._io.records import Record
from rlgroup_frames.schema._quirks import Quirk


class VerlGenerations(Format):
    """`trainer.log_val_generations`: a wide row per step in W&B, and a file per step in MLflow."""

    name = "verl-generations"
    estimator = "verl/grpo"
    quirks = (Quirk.EVALUATION, Quirk.SAMPLED)

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        if re.match(r"val_step\d+\.json(?!l)", path.name):
            return record.keys() == {"input", "output", "score"}
        return record.keys() >= {"step", "input_1", "output_1", "score_1"}

    def parse(self, record: Record) -> Sequence[Row]:
        numbered = takewhile(lambda end: f"input{end}" in record, (f"_{n}" for n in count(1)))
        ends = [""] if "input" in record else list(numbered)
        if not ends:
            raise BadRecord("not a row of verl's generations: it lacks input")
        return [
            Row(
                step=to_integer(record.get("step"), "step"),
                prompt=to_text(record[f"input{end}"], "user"),
                response=to_text(record.get(f"output{end}"), "assistant"),
                reward=self.reward(record.get(f"score{end}"), f"score{end}"),
            )
            for end in ends
        ]


class OpenRlhf(Format):
    """One rollout per step, in W&B's `train/generated_samples`."""

    name = "openrlhf"
    estimator = "openrlhf/grpo"
    quirks = (Quirk.SAMPLED,)
    caveats: ClassVar = {
        "nothing": "OpenRLHF logs one rollout per step, with the prompt inside its response. To "
        "audit whole groups, log every rollout from your reward function."
    }

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        return record.keys() == {"global_step", "text", "reward"}

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        return replace(layout, split=layout.split or "train")

    def parse(self, record: Record) -> Sequence[Row]:
        if "text" not in record:
            raise BadRecord("not an OpenRLHF row: it lacks text")
        row = Row(
            step=to_integer(record.get("global_step"), "global_step"),
            response=to_text(record["text"], "assistant"),
            reward=self.reward(record.get("reward"), "reward"),
        )
        return [row]
