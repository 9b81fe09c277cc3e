"""AReaL's `{rollout,eval-rollout}/{version}/{task_id}.jsonl`: a file per group."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePath
from typing import ClassVar

from msgspec.structs import replace

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.messages import to_text
from rlgroup_frames._formats.places import Place
from rlgroup_frames._formats.values import BadRecord, to_count, to_id, to_integer
from rlgroup_frames._io.records import Record
from rlgroup_frames._words import find_shared_start

_SPLITS = {"rollout": "train", "eval-rollout": "validation"}
_END_TOKEN = re.compile(r"(<\|(im_end|eot_id|endoftext|end_of_text)\|>|<end_of_turn>|</s>)\Z")
# Matches up to the chat template's last assistant header.
_UP_TO_HANDOVER = re.compile(r".*(assistant|<start_of_turn>model)(<\|end_header_id\|>)?\n+", re.S)


class Areal(Format):
    name = "areal"
    estimator = "areal/grpo"
    caveats: ClassVar = {
        "logged id": "AReaL logs no step, so each group's newest policy version is its step here. "
        "The dump includes the groups that AReaL's filter rejected, and does not mark them."
    }
    _last_index = -1

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        return record.keys() >= {"task_id", "sample_idx", "seqlen", "head_version", "tail_version"}

    @classmethod
    def place(cls, path: PurePath) -> Place:
        version, kind = path.parent, path.parent.parent
        if not re.fullmatch(r"\d{1,12}", version.name):
            return super().place(path)
        root = kind.parent if kind.name in _SPLITS else kind
        return Place(root, _SPLITS.get(kind.name), int(version.name))

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        return replace(layout, whole=True)

    @cached_property
    def _groups(self) -> dict[str | None, list[list[Row]]]:
        """The groups of each `task_id`. A restart reuses the ids, and appends to the same files."""
        return {}

    def parse(self, record: Record) -> Sequence[Row]:
        if "sample_idx" not in record:
            raise BadRecord("not an AReaL row: it lacks sample_idx")
        pop = record.pop
        index = to_integer(record["sample_idx"], "sample_idx") or 0
        length, untrained = (to_count(pop(name, None)) for name in ("seqlen", "prompt_len"))
        # The version is -1 if AReaL included the prompt's tokens in it.
        oldest = to_count(record.get("head_version"))
        completion = to_text(pop("completion", None), "assistant")
        row = Row(
            prompt=to_text(pop("prompt", None), "user"),
            response=completion and _END_TOKEN.sub("", completion),
            reward=self.reward(pop("reward", None), "reward"),
            prompt_tokens=untrained,
            response_tokens=None if length is None or untrained is None else length - untrained,
            policy_version=None if oldest is None or oldest < 0 else oldest,
            extra=record,
        )
        submission = to_id(pop("task_id", None))
        groups = self._groups.setdefault(submission, [])
        if not groups or index <= self._last_index:
            groups.append([])
        groups[-1].append(row)
        self._last_index = index
        row.logged_group_id = submission if len(groups) == 1 else f"{submission}.{len(groups)}"
        return [row]

    def finish(self) -> None:
        for groups in self._groups.values():
            for rows in groups:
                _correct_prompts(rows)


def _correct_prompts(rows: list[Row]) -> None:
    """Correct the boundary between prompt and response in one group.

    AReaL logs the number of untrained tokens as the prompt's length, and that includes tool
    results. Each logged prompt then runs into the first turn, by a different amount.
    """
    prompts = [row.prompt or "" for row in rows]
    shared = find_shared_start(prompts)
    if not shared or len(set(prompts)) == 1:
        return
    handover = _UP_TO_HANDOVER.match(shared)
    prompt = handover[0] if handover else shared
    for row, logged in zip(rows, prompts, strict=True):
        row.prompt, row.response = prompt, logged[len(prompt) :] + (row.response or "")
        row.prompt_tokens = None
