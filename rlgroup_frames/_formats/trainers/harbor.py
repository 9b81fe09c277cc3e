"""Harbor's `{job}/{trial}/result.json`, with the text of the ATIF trajectory beside it."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, ClassVar

from msgspec.structs import replace

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.components import pick_numbers
from rlgroup_frames._formats.conversations import omit, pick_objects, split_conversation, sum_counts
from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.places import Place
from rlgroup_frames._formats.trainers import atif
from rlgroup_frames._formats.values import BadRecord, hash_text, to_id
from rlgroup_frames._io.files import exists, open_file, to_location
from rlgroup_frames._io.records import Record, Unreadable
from rlgroup_frames.schema._quirks import Quirk

_TRIAL_FOLDER = re.compile(r".+__[A-Za-z0-9]{7}")
_RESULTS = ("result.json", "results.json")
# These exceptions mean that the agent hit a limit. The trial is still graded, so it is no error.
_LIMITS = {
    "AgentTimeoutError": "timeout",
    "ContextLengthExceededError": "length",
    "OutputLengthExceededError": "length",
}


class Harbor(Format):
    name = "harbor"
    quirks = (Quirk.EVALUATION,)
    caveats: ClassVar = {
        "logged id": "Trials without a reward are left out here. Harbor's mean counts them as 0."
    }

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        is_trial = record.keys() >= {"task_name", "trial_name", "task_checksum", "agent_info"}
        is_bare = atif.is_trajectory(record) and "reward" not in record
        return is_trial or is_bare or record.keys() >= {"n_total_trials", "stats"}

    @classmethod
    def side_file(cls, path: PurePath) -> str | None:
        for folder in path.parents:
            is_result = folder == path.parent and path.name.startswith(_RESULTS)
            is_trial = _TRIAL_FOLDER.fullmatch(folder.name) and not is_result
            if is_trial and _has_field(folder / "config.json", "trial_name"):
                return "part of a Harbor trial, which is read through its result.json"
        is_settings = path.name in ("config.json", "lock.json")
        if is_settings and _has_field(path.parent / "result.json", "n_total_trials"):
            return "the settings of a Harbor job"
        return None

    @classmethod
    def place(cls, path: PurePath) -> Place:
        return Place(
            path.parent.parent if path.name.startswith(_RESULTS) else path.parent, None, None
        )

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        if "n_total_trials" in sample[0]:
            raise Unreadable(
                "the summary of a Harbor job, whose trials are in the folders beside it"
            )
        if atif.is_trajectory(sample[0]) and "reward" not in layout.fields:
            raise Unreadable(
                "an ATIF trajectory, which has no reward; give its Harbor job's folder"
            )
        rewards = _read_rewards(sample[0])
        if len(rewards) > 1 and "reward" not in rewards | layout.fields:
            layout = replace(
                layout, guessed={"reward": f"verifier_result.rewards.{_choose_reward(rewards)}"}
            )
        return replace(layout, folder=to_location(path.parent))

    def parse(self, record: Record) -> Sequence[Row]:
        if atif.is_trajectory(record):
            prompt, response = split_conversation(atif.to_messages(record))
            return [Row(prompt=prompt, response=response, extra=omit(record, "steps"))]
        if "task_name" not in record:
            raise BadRecord("not a Harbor trial: it lacks task_name")
        stages, rewards = pick_objects(record.get("step_results")), _read_rewards(record)
        folders = [f"steps/{_name_folder(stage)}/agent" for stage in stages] or ["agent"]
        extra = omit(record, "task_name", "trial_name", "agent_result", "step_results")
        try:
            messages = [m for name in folders for m in atif.read(f"{self.layout.folder}/{name}")]
        except Unreadable as error:
            # Keep the trial's reward even if its text is unreadable.
            messages, extra["trajectory_error"] = [], str(error)
        prompt, response = split_conversation(messages)
        task, source = to_id(record["task_name"]), to_id(record.get("source"))
        agent = (at(record, "agent_info", "name"), at(record, "agent_info", "model_info", "name"))
        failure = to_id(at(record, "exception_info", "exception_type"))
        tokens = (at(stage, "agent_result", "n_output_tokens") for stage in stages or [record])
        row = Row(
            logged_group_id="/".join(str(part) for part in (source, task, *agent) if part),
            rollout_id=to_id(record.get("trial_name")),
            task_id=task,
            prompt=prompt,
            # An agent's first message may show the container's name, which differs in each trial.
            prompt_key=hash_text(f"{source}/{task}"),
            response=response,
            reward=self.reward(rewards.get(_choose_reward(rewards)), "reward"),
            status="error" if failure and failure not in _LIMITS else "ok",
            finish_reason=_LIMITS.get(failure or ""),
            data_source=source,
            response_tokens=sum_counts(tokens),
            components=omit(rewards, "reward"),
            extra=extra,
        )
        return [row]


def _read_rewards(trial: Record) -> dict[str, float | None]:
    return pick_numbers(at(trial, "verifier_result", "rewards"))


def _choose_reward(rewards: dict[str, float | None]) -> str:
    return "reward" if "reward" in rewards else next(iter(rewards), "")


def _name_folder(stage: Any) -> str:
    """A stage's folder name, cleaned so that it cannot point outside the trial's folder."""
    return PurePath(str(stage.get("step_name"))).name.replace("..", "")


def _has_field(path: PurePath, name: str) -> bool:
    if not exists(to_location(path)):
        return False
    with open_file(to_location(path)) as file:
        return f'"{name}"'.encode() in file.read(1 << 16)
