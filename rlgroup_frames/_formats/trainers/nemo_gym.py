"""Rollouts collected by NeMo Gym, in the shape of the OpenAI Responses API."""

from collections.abc import Sequence
from pathlib import PurePath

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.components import pick_numbers, take_components
from rlgroup_frames._formats.messages import to_text
from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.values import (
    BadRecord,
    as_json,
    hash_text,
    to_count,
    to_finish_reason,
    to_id,
    to_string,
)
from rlgroup_frames._io.records import Record, Skip, Unreadable
from rlgroup_frames.schema._quirks import Quirk


class NemoGym(Format):
    name = "nemo-gym"
    quirks = (Quirk.NUMBERS_BY_FILE,)

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        collected = "reward" in record and isinstance(at(record, "response", "output"), list)
        return bool(record.keys() & {"responses_create_params", "_ng_failure_class"}) or collected

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        if not any(
            record.keys() & {"reward", "response", "_ng_failure_class"} for record in sample
        ):
            raise Unreadable("NeMo Gym prompts with no reward or response, so not rollouts")
        return layout

    def parse(self, record: Record) -> Sequence[Row] | Skip:
        if record.get("_ng_failure_class"):
            return Skip("failed attempt that NeMo Gym does not score")
        if not record.keys() & {"responses_create_params", "response"}:
            raise BadRecord("not a NeMo Gym row: it lacks responses_create_params and response")
        pop = record.pop
        request, response = pop("responses_create_params", None), pop("response", None)
        output = at(response, "output")
        if isinstance(output, list) and output and isinstance(output[-1], list):
            output = output[-1]  # one growing history per turn
        index = to_id(pop("_ng_task_index", None))
        task = to_id(pop("task_idx", None))
        asked = [at(request, name) for name in ("instructions", "input", "tools")]
        cut = to_finish_reason(at(response, "incomplete_details", "reason"))
        masked = pop("mask_sample", None)
        row = Row(
            logged_group_id=index or task,
            task_id=task or index,
            prompt=to_text(asked[1], "user"),
            prompt_key=hash_text(as_json(asked)) if request else None,
            response=to_text(output, "assistant"),
            reward=self.reward(pop("reward", None), "reward"),
            status=("error" if at(response, "error") else "ok") if response else None,
            finish_reason=cut or ("stop" if at(response, "status") == "completed" else None),
            data_source=to_id(at(record, "agent_ref", "name")),
            reference=to_string(pop("expected_answer", None)),
            prompt_tokens=to_count(at(response, "usage", "input_tokens")) or None,
            response_tokens=to_count(at(response, "usage", "output_tokens")) or None,
            masked=masked if isinstance(masked, bool) else None,
            components=pick_numbers(pop("reward_components", None))
            | take_components(record, all_numbers=False),
            extra=record,
        )
        if row.masked:
            # A masked sample's reward is a placeholder, which NeMo Gym leaves out of every score.
            record["masked_reward"], row.reward = row.reward, None
            row.status = "error" if record.get("failure_kind") else row.status
        return [row]
