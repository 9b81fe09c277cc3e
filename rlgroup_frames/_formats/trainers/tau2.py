"""tau2-bench's results: one document, or an index beside a folder with a file per simulation."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.components import numbers_in
from rlgroup_frames._formats.conversations import objects, sides, summed, without
from rlgroup_frames._formats.messages import tool_call
from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.places import Place, unpacked
from rlgroup_frames._formats.values import BadRecord, identifier, key
from rlgroup_frames._io.files import located, names_in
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
        if is_index and names_in(located(path.parent / "simulations")):
            raise Unreadable("tau2-bench's index of the folder simulations, which has the rollouts")
        return layout

    def parse(self, record: Record) -> Sequence[Row]:
        if "task_id" in record:
            return [self._row(record, None, None)]
        if "tasks" not in record:
            raise BadRecord("not a tau2-bench result: it lacks task_id and tasks")
        # Earlier versions keep all runs in one folder, each in a file of its own name.
        stem = PurePath(unpacked(self.layout.name)).stem
        domain = identifier(at(record, "info", "environment_info", "domain_name"))
        simulations = objects(record.get("simulations") or record.get("simulation_index"))
        return [self._row(one, None if stem == "results" else stem, domain) for one in simulations]

    def _row(self, simulation: Record, run: str | None, domain: str | None) -> Row:
        logged = objects(simulation.get("messages")) or _from_ticks(simulation.get("ticks"))
        # The agent's greeting is scripted, so the prompt runs to the user's first words.
        cut = next((n + 1 for n, m in enumerate(logged) if m.get("role") == "user"), None)
        prompt, response = sides([_as_chat(message) for message in logged], cut)
        task, ending = (identifier(simulation.get(n)) for n in ("task_id", "termination_reason"))
        given = simulation.get("reward", at(simulation, "reward_info", "reward"))
        reward = None if ending == "infrastructure_error" else self.reward(given, "reward")
        own = (message for message in logged if message.get("role") == "assistant")
        return Row(
            run_id=run,
            rollout_id=identifier(simulation.get("id")),
            task_id=task,
            prompt=prompt,
            # The user's words are sampled, so only the task is the same in each trial.
            prompt_key=key(f"{domain}/{task}"),
            response=response,
            reward=1.0 if reward and abs(reward - 1) <= _TOLERANCE else reward,
            status="error" if ending in _FAILURES else "ok",
            finish_reason="length" if ending == "context_window_exceeded" else ending,
            data_source=domain,
            response_tokens=summed(at(message, "usage", "completion_tokens") for message in own),
            components=numbers_in(at(simulation, "reward_info", "reward_breakdown")),
            extra=without(simulation, "id", "task_id", "messages", "ticks", "policy"),
        )


def _as_chat(message: Record) -> Record:
    if message.get("role") == "tool" and message.get("requestor") == "user":
        return message | {"role": "environment"}  # the user has tools too
    calls = objects(message.get("tool_calls"))
    made = [tool_call(call.get("id"), call.get("name"), call.get("arguments")) for call in calls]
    return message | {"tool_calls": made}


def _from_ticks(ticks: Any) -> list[Record]:
    """A voice conversation, whose speech is logged in slices of time, as messages."""
    messages: list[Record] = []
    for tick in objects(ticks):
        for side, role in (("user", "user"), ("agent", "assistant")):
            said, calls = at(tick, f"{side}_chunk", "content"), tick.get(f"{side}_tool_calls")
            if said or calls:
                if not messages or messages[-1].get("role") != role or messages[-1]["tool_calls"]:
                    messages.append({"role": role, "content": ""})
                messages[-1]["content"] += str(said or "")
                messages[-1]["tool_calls"] = calls
            results = objects(tick.get(f"{side}_tool_results"))
            messages += [result | {"role": "tool"} for result in results]
    return messages
