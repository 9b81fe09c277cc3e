"""tinker-cookbook's `iteration_N/*_rollout_summaries.jsonl`. It has numbers, but no text."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from rlgroup_frames._formats.base import Format, Row
from rlgroup_frames._formats.components import pick_numbers
from rlgroup_frames._formats.conversations import pick_objects, sum_counts
from rlgroup_frames._formats.values import BadRecord, to_count, to_id, to_integer
from rlgroup_frames._io.records import Record


class Tinker(Format):
    name = "tinker-cookbook"
    estimator = "tinker/grpo"

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        own = {"group_idx", "traj_idx", "total_reward", "final_reward", "trajectory_metrics"}
        return record.keys() >= own

    @classmethod
    def side_file(cls, path: PurePath) -> str | None:
        if path.name.endswith("_logtree.json") and re.fullmatch(r"iteration_\d+", path.parent.name):
            return "tinker-cookbook's display of some of the rollouts"
        return None

    def parse(self, record: Record) -> Sequence[Row]:
        if "group_idx" not in record:
            raise BadRecord("not a tinker-cookbook row: it lacks group_idx")
        pop = record.pop
        split, _, label = str(pop("split", None) or "train").partition("/")
        group, turns = to_id(pop("group_idx")), pick_objects(record.get("steps"))
        tags = record.get("tags")
        source = "/".join(map(str, tags)) if isinstance(tags, list) else None
        metrics: dict[str, float | None] = {}
        for logged in [*(turn.get("metrics") for turn in turns), record.get("trajectory_metrics")]:
            metrics |= pick_numbers(logged)
        row = Row(
            split="train" if split == "train" else "validation",
            step=to_integer(pop("iteration", None), "iteration"),
            # Each evaluation of an iteration numbers its groups from 0.
            logged_group_id=f"{label}/{group}" if label and group else group,
            reward=self.reward(pop("total_reward", None), "total_reward"),
            data_source=source or label or None,
            prompt_tokens=to_count(turns[0].get("ob_len")) if turns else None,
            response_tokens=sum_counts(turn.get("ac_len") for turn in turns),
            n_turns=len(turns),
            policy_version=to_count(pop("sampling_client_step", None)),
            components=metrics,
            extra=record,
        )
        return [row]
