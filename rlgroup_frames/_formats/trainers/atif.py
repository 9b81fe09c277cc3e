"""Trajectories in the Agent Trajectory Interchange Format, as chat messages."""

from pathlib import PurePath

from rlgroup_frames._formats.conversations import pick_objects
from rlgroup_frames._formats.messages import make_tool_call
from rlgroup_frames._formats.nested import at
from rlgroup_frames._io.files import exists, open_file
from rlgroup_frames._io.json_document import read_document
from rlgroup_frames._io.records import Bad, Record, Unreadable


def is_trajectory(record: Record) -> bool:
    return str(record.get("schema_version")).startswith("ATIF-") and "steps" in record


def read(folder: str) -> list[Record]:
    """The messages of a folder's `trajectory.json`, and of the files that continue it."""
    found, name, seen = [], "trajectory.json", {"", ".."}
    while name not in seen and exists(f"{folder}/{name}"):
        seen.add(name)
        try:
            with open_file(f"{folder}/{name}") as file:
                _, trajectory = next(read_document(file), (1, Bad("an empty file")))
        except PermissionError:  # the agent's container may write as another user
            trajectory = Bad("permission denied")
        if isinstance(trajectory, Bad):
            raise Unreadable(f"{name}: {trajectory.reason}")
        found += to_messages(trajectory)
        name = PurePath(str(trajectory.get("continued_trajectory_ref") or "")).name
    return found


def to_messages(trajectory: Record) -> list[Record]:
    found = []
    for step in pick_objects(trajectory.get("steps")):
        if step.get("is_copied_context"):
            continue
        calls = [
            make_tool_call(
                call.get("tool_call_id"), call.get("function_name"), call.get("arguments")
            )
            for call in pick_objects(step.get("tool_calls"))
        ]
        role = "assistant" if step.get("source") == "agent" else step.get("source")
        said = {"content": step.get("message"), "reasoning_content": step.get("reasoning_content")}
        found.append({"role": role, **said, "tool_calls": calls})
        found += _convert_results(pick_objects(at(step, "observation", "results")), calls)
    return found


def _convert_results(results: list[Record], calls: list[Record]) -> list[Record]:
    if not calls:
        return [{"role": "environment", "content": result.get("content")} for result in results]
    answers = [(result.get("source_call_id"), result.get("content")) for result in results]
    if len(answers) == 1 and answers[0][0] is None:
        # A terminal agent sends several commands, and then sees the screen once.
        answers = [(call["id"], "") for call in calls[:-1]] + [(calls[-1]["id"], answers[0][1])]
    return [{"role": "tool", "tool_call_id": call, "content": said} for call, said in answers]
