"""SkyRL's `dumped_evals/global_step_{N}_evals/{source}.jsonl`."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import PurePath
from typing import ClassVar

from msgspec.structs import replace

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.messages import to_text
from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.values import (
    BadRecord,
    to_finish_reason,
    to_id,
    to_number,
    to_string,
)
from rlgroup_frames._io.records import Record
from rlgroup_frames.schema._made_up_ids import make_id


class SkyRl(Format):
    name = "skyrl"
    estimator = "skyrl/dr-grpo"
    folders = r"dumped_evals|global_step_\d+_evals|eval_only"
    caveats: ClassVar = {
        "prompt": "The dump does not name SkyRL's version, so the default from 0.5.0 is assumed: "
        "skyrl/dr-grpo. For an earlier version, give --estimator skyrl/grpo."
    }

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        return record.keys() >= {"input_prompt", "output_response", "score"}

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        # A step-wise dump has a row for each turn, and always a score for each token.
        return replace(layout, split="validation", whole=isinstance(sample[0].get("score"), list))

    @cached_property
    def _rows(self) -> list[tuple[Row, int]]:
        return []

    def finish(self) -> None:
        """Join the turns of step-wise rollouts. No field marks them, but each extends the last."""
        rollouts = [self._rows[:1]]
        for (before, _), (row, line) in pairwise(self._rows):
            if not _continues(row, before):
                rollouts.append([])
            rollouts[-1].append((row, line))
        for turns in (turns for turns in rollouts if len(turns) > 1):
            for n, (row, _) in enumerate(turns):
                row.rollout_id, row.turn = make_id(self.layout.name, turns[-1][1]), n

    def parse(self, record: Record) -> Sequence[Row]:
        if "input_prompt" not in record:
            raise BadRecord("not a SkyRL row: it lacks input_prompt")
        pop = record.pop
        score, tokens = pop("score", None), None
        if isinstance(score, list):
            parts = [to_number(part, "score") for part in score]
            known = [part for part in parts if part is not None]
            exact = math.fsum(known) if all(map(math.isfinite, known)) else sum(known)
            score, tokens = exact if known and len(known) == len(parts) else None, len(parts)
        stop = to_finish_reason(pop("stop_reason", None))
        row = Row(
            prompt=to_text(pop("input_prompt"), "user"),
            response=to_text(pop("output_response", None), "assistant"),
            reward=self.reward(score, "score"),
            status=stop and ("error" if stop in ("error", "abort") else "ok"),
            finish_reason=stop,
            response_tokens=tokens,
            data_source=to_id(pop("data_source", None)),
            reference=to_string(at(record, "env_extras", "reward_spec", "ground_truth")),
            extra=record,
        )
        if self.layout.whole:
            self._rows.append((row, self.cursor.line))
        return [row]


def _continues(row: Row, before: Row) -> bool:
    if not (row.prompt and before.prompt and before.response) or row.extra != before.extra:
        return False
    return row.prompt.startswith(before.prompt + before.response)
