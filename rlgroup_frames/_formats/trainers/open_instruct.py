"""open-instruct's `{run}_rollouts_{shard}.jsonl`. It has token IDs and no text."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePath
from typing import ClassVar

from rlgroup_frames._formats.base import Format, Row
from rlgroup_frames._formats.conversations import omit
from rlgroup_frames._formats.nested import to_list
from rlgroup_frames._formats.tokens import hash_tokens, starts_twice
from rlgroup_frames._formats.values import (
    BadRecord,
    to_finish_reason,
    to_id,
    to_integer,
    to_number,
    to_string,
    unwrap_single,
)
from rlgroup_frames._io.files import exists, to_location
from rlgroup_frames._io.records import Record
from rlgroup_frames.schema._quirks import Quirk


class OpenInstruct(Format):
    name = "open-instruct"
    estimator = "open-instruct/centered"
    quirks = (Quirk.LOGS_ADVANTAGES,)
    caveats: ClassVar = {
        "logged id": "By default open-instruct drops flat groups before it writes this dump, so "
        "the audit covers only the groups that it kept."
    }

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        own = {"sample_idx", "prompt_idx", "prompt_tokens", "advantage", "request_info"}
        return record.keys() >= own and isinstance(record.get("response_tokens"), list)

    @classmethod
    def side_file(cls, path: PurePath) -> str | None:
        run = path.name.removesuffix("_metadata.jsonl")
        if run != path.name and exists(to_location(path.parent / f"{run}_rollouts_000000.jsonl")):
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
        prompt, response = (to_list(pop(n, None), n) for n in ("prompt_tokens", "response_tokens"))
        row = Row(
            run_id=self._run,
            split="train",
            step=to_integer(pop("step", None), "step"),
            logged_group_id=to_id(pop("prompt_idx")),
            prompt_key=hash_tokens(prompt),
            response_key=hash_tokens(response),
            reward=self.reward(pop("reward", None), "reward"),
            logged_advantage=to_number(pop("advantage", None), "advantage"),
            finish_reason=to_finish_reason(pop("finish_reason", None)),
            # These two are lists with an item for each verifier. Usually there is only one.
            data_source=to_id(unwrap_single(pop("dataset", None))),
            reference=to_string(unwrap_single(pop("ground_truth", None))),
            prompt_tokens=len(prompt),
            response_tokens=len(response),
            double_start=starts_twice(prompt),
            extra=omit(record, "logprobs"),
        )
        return [row]
