"""ROLL's `rollout_dump_data.step_N.jsonl`: one line of columns, which arrive here as rows."""

from collections.abc import Sequence
from pathlib import PurePath

from rlgroup_frames._formats.base import Format, Row
from rlgroup_frames._formats.conversations import (
    join_histories,
    omit,
    pick_objects,
    split_conversation,
)
from rlgroup_frames._formats.messages import to_text
from rlgroup_frames._formats.nested import at, from_json
from rlgroup_frames._formats.values import (
    BadRecord,
    hash_text,
    to_id,
    to_integer,
    to_split,
    to_string,
)
from rlgroup_frames._io.records import Record, Skip

_GROUP = ("tag", "group_id", "episode_id", "seed")
_FAILURES = ("ABORT", "ENV_RESET_FAILED", "SANDBOX_INIT_FAILED", "LLM_GENERATE_FAILED")


class Roll(Format):
    name = "roll"
    estimator = "roll/grpo"

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        rlvr = record.keys() >= {"responses", "scores", "sampling_params"}
        agentic = "trajectory_data" in record and (
            "exp_name" in record or path.name.startswith("rollout_dump_data")
        )
        return type(record.get("global_step")) is int and (rlvr or agentic)

    def parse(self, record: Record) -> Sequence[Row] | Skip:
        step = to_integer(record.pop("global_step", None), "global_step")
        if "trajectory_data" in record and record["trajectory_data"] is None:
            return Skip("earlier turn or placeholder, with no trajectory of its own")
        row = (
            self._parse_agentic(record) if "trajectory_data" in record else self._parse_rlvr(record)
        )
        row.step = step
        return [row]

    def _parse_rlvr(self, record: Record) -> Row:
        if "responses" not in record or isinstance(record["responses"], list):
            raise BadRecord("not a ROLL dump: it lacks responses, or its columns differ in length")
        pop = record.pop
        asked = pop("prompt", None)
        prompt = to_text(pick_objects(from_json(pop("messages", None))) or asked, "user")
        source = to_id(record.get("tag")) or to_id(record.get("domain"))
        # A run mixes several datasets, whose ids may clash or be missing.
        item = to_id(record.get("id")) or (prompt and hash_text(prompt)[:12])
        return Row(
            split="train",
            task_id=f"{source}/{item}" if source and item else item or None,
            prompt=prompt,
            response=to_text(pop("responses"), "assistant"),
            reward=self.reward(pop("scores", None), "scores"),
            data_source=source,
            reference=to_string(pop("ground_truth", None)),
            extra=omit(record, "sampling_params"),
        )

    def _parse_agentic(self, record: Record) -> Row:
        data = from_json(record.pop("trajectory_data"))
        if not isinstance(data, dict):
            raise BadRecord("trajectory_data is not a JSON object")
        logged = from_json(record.pop("messages", None)) or data.get("messages")
        # The native manager logs a list of conversations.
        histories = logged if isinstance(logged, list) and not pick_objects(logged) else [logged]
        prompt, response = split_conversation(join_histories(map(pick_objects, histories)))
        group = [to_id(at(data, "env_info", name)) for name in _GROUP]
        ending = to_id(at(data, "failure_info", "stop_reason"))
        return Row(
            split=to_split(at(data, "env_info", "mode")),
            logged_group_id="_".join(filter(None, group)) if group[1] else None,
            rollout_id=to_id(data.get("trajectory_id")),
            prompt=prompt,
            response=response,
            reward=self.reward(at(data, "reward_info", "episode_reward"), "episode_reward"),
            status=ending and ("error" if ending in _FAILURES else "ok"),
            finish_reason="length" if ending == "MAX_LENGTH" else ending and ending.lower(),
            data_source=group[0],
            extra=record | omit(data, "trajectory_id", "messages"),
        )
