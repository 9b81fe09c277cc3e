"""open-instruct's `{run}_rollouts_{shard}.jsonl`. It has token IDs and no text."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePath
from typing import ClassVar

from rlgroup_frames._formats.base import Format, Row
from rlgroup_frames._formats.conversations import without
from rlgroup_frames._formats.nested import sequence
from rlgroup_frames._formats.tokens import starts_twice, token_key
from rlgroup_frames._formats.values import (
    BadRecord,
    alone,
    finish_reason,
    identifier,
    integer,
    number,
    plain,
)
from rlgroup_frames._io.files import exists, located
from rlgroup_frames._io.records import Record
from rlgroup_frames.schema._quirks import Quirk


class OpenInstruct(Format):
    name = "open-instruct"
    estimator = "open-instruct/centered"
    quirks = (Quirk.LOGS_ADVANTAGES,)
    caveats: ClassVar = {
        "logged id": "By default open-instruct drops flat groups before it writes this dump, so "
        "the figures cover only the groups that it kept."
    }

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        own = {"sample_idx", "prompt_idx", "prompt_tokens", "advantage", "request_info"}
        return record.keys() >= own and isinstance(record.get("response_tokens"), list)

    @classmethod
    def side_file(cls, path: PurePath) -> str | None:
        run = path.name.removesuffix("_metadata.jsonl")
        if run != path.name and exists(located(path.parent / f"{run}_rollouts_000000.jsonl")):
            return "open-instruct's description of the run"
        return None

    @cached_property
    def _run(self) -> str | None:
        """Several runs may share a folder."""
        named = re.match(r"(.+)_rollouts_\d+\.", PurePath(self.layout.name).name)
        return named[1] if named else None

    def parse(self, record: Record) -> Sequence[Row]:
        if "prompt_idx" not in record:
            raise BadRecord("not an open-instruct row: it lacks prompt_idx")
        pop = record.pop
        prompt, response = (sequence(pop(n, None), n) for n in ("prompt_tokens", "response_tokens"))
        row = Row(
            run_id=self._run,
            split="train",
            step=integer(pop("step", None), "step"),
            logged_group_id=identifier(pop("prompt_idx")),
            prompt_key=token_key(prompt),
            response_key=token_key(response),
            reward=self.reward(pop("reward", None), "reward"),
            logged_advantage=number(pop("advantage", None), "advantage"),
            finish_reason=finish_reason(pop("finish_reason", None)),
            # These two are lists with an item per verifier, of which there is mostly one.
            data_source=identifier(alone(pop("dataset", None))),
            reference=plain(alone(pop("ground_truth", None))),
            prompt_tokens=len(prompt),
            response_tokens=len(response),
            double_start=starts_twice(prompt),
            extra=without(record, "logprobs"),
        )
        return [row]
