"""tau2-bench's results: one document, or an index beside a folder with a file per simulation."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.components import pick_numbers
from rlgroup_frames._formats.conversations import omit, pick_objects, split_conversation, sum_counts
from rlgroup_frames._formats.messages import make_tool_call
from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.places import Place, strip_compression
from rlgroup_frames._formats.values import BadRecord, hash_text, to_id
from rlgroup_frames._io.files import list_names, to_location
from rlgroup_frames._io.records import Record, Unreadable
from rlgroup_frames.schema._quirks import Quirk

_SIMULATION = {"id", "task_id", "start_time", "end_time", "duration", "termination_reason"}
_FAILURES = ("infrastructure_error", "unexpected_error", "user_error")
# tau2-bench counts a reward this near to 1 as a success.
_TOLERANCE = 1e-6


class Tau2(Format):
    name = "tau2-bench"
    quirks = (Quirk.EVALUATION,)

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        if "tasks" in record:
            return bool(at(record, "info", "user_info") and at(record, "info", "environment_info"))
        # A field without a value may be left out.
        has_content = bool(record.keys() & {"reward_info", "messages", "ticks"})
        return record.keys() >= _SIMULATION and has_content and "reward" not in record

    @classmethod
    def place(cls, path: PurePath) -> Place:
        folder = path.parent
        return Place(folder.parent if folder.name == "simulations" else folder, None, None)

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        is_index = "tasks" in sample[0] and not sample[0].get("simulations")
        if is_index and list_names(to_location(path.parent / "simulations")):
            raise Unreadable("tau2-bench's index of the folder simulations, which has the rollouts")
        return layout

    def parse(self, record: Record) -> Sequence[Row]:
        if "task_id" in record:
            return [self._make_row(record, None, None)]
        if "tasks" not in record:
            raise BadRecord("not a tau2-bench result: it lacks task_id and tasks")
        # Earlier versions keep all runs in one folder, each in a file of its own name.
        stem = PurePath(strip_compression(self.layout.name)).stem
        domain = to_id(at(record, "info", "environment_info", "domain_name"))
        simulations = pick_objects(record.get("simulations") or record.get("simulation_index"))
        return [
            self._make_row(one, None if stem == "results" else stem, domain) for one in simulations
        ]

    def _make_row(self, simulation: Record, run: str | None, domain: str | None) -> Row:
        logged = pick_objects(simulation.get("messages")) or _join_ticks(simulation.get("ticks"))
        # The agent's greeting is scripted, so the prompt runs to the user's first words.
        cut = next((n + 1 for n, m in enumerate(logged) if m.get("role") == "user"), None)
        prompt, response = split_conversation([_as_chat(message) for message in logged], cut)
        task, ending = (to_id(simulation.get(n)) for n in ("task_id", "termination_reason"))
        given = simulation.get("reward", at(simulation, "reward_info", "reward"))
        reward = None if ending == "infrastructure_error" else self.reward(given, "reward")
        own = (message for message in logged if message.get("role") == "assistant")
        return Row(
            run_id=run,
            rollout_id=to_id(simulation.get("id")),
            task_id=task,
            prompt=prompt,
            # The user's words are sampled, so only the task is the same in each trial.
            prompt_key=hash_text(f"{domain}/{task}"),
            response=response,
            reward=1.0 if reward and abs(reward - 1) <= _TOLERANCE else reward,
            status="error" if ending in _FAILURES else "ok",
            finish_reason="length" if ending == "context_window_exceeded" else ending,
            data_source=domain,
            response_tokens=sum_counts(
                at(message, "usage", "completion_tokens") for message in own
            ),
            components=pick_numbers(at(simulation, "reward_info", "reward_breakdown")),
            extra=omit(simulation, "id", "task_id", "messages", "ticks", "policy"),
        )


def _as_chat(message: Record) -> Record:
    if message.get("role") == "tool" and message.get("requestor") == "user":
        return message | {"role": "environment"}  # the user has tools too
    calls = pick_objects(message.get("tool_calls"))
    made = [
        make_tool_call(call.get("id"), call.get("name"), call.get("arguments")) for call in calls
    ]
    return message | {"tool_calls": made}


def _join_ticks(ticks: Any) -> list[Record]:
    """A voice conversation, whose speech is logged in slices of time, as messages."""
    messages: list[Record] = []
    for tick in pick_objects(ticks):
        for side, role in (("user", "user"), ("agent", "assistant")):
            said, calls = at(tick, f"{side}_chunk", "content"), tick.get(f"{side}_tool_calls")
            if said or calls:
                if not messages or messages[-1].get("role") != role or messages[-1]["tool_calls"]:
                    messages.append({"role": role, "content": ""})
                messages[-1]["content"] += str(said or "")
                messages[-1]["tool_calls"] = calls
            results = pick_objects(tick.get(f"{side}_tool_results"))
            messages += [result | {"role": "tool"} for result in results]
    return messages
