"""Harbor's `{job}/{trial}/result.json`, with the text of the ATIF trajectory beside it."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, ClassVar

from msgspec.structs import replace

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.components import numbers_in
from rlgroup_frames._formats.conversations import objects, sides, summed, without
from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.places import Place
from rlgroup_frames._formats.trainers import atif
from rlgroup_frames._formats.values import BadRecord, identifier, key
from rlgroup_frames._io.files import exists, located, opened
from rlgroup_frames._io.records import Record, Unreadable
from rlgroup_frames.schema._quirks import Quirk

_TRIAL_FOLDER = re.compile(r".+__[A-Za-z0-9]{7}")
_RESULTS = ("result.json", "results.json")
# The agent used up what it was allowed. The trial is still graded, and the harness did not fail.
_LIMITS = {
    "AgentTimeoutError": "timeout",
    "ContextLengthExceededError": "length",
    "OutputLengthExceededError": "length",
}


class Harbor(Format):
    name = "harbor"
    quirks = (Quirk.EVALUATION,)
    caveats: ClassVar = {
        "logged id": "Harbor's own mean counts a trial without a reward as 0. Here it is left out."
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
        rewards = _rewards(sample[0])
        if len(rewards) > 1 and "reward" not in rewards | layout.fields:
            layout = replace(
                layout, guessed={"reward": f"verifier_result.rewards.{_main(rewards)}"}
            )
        return replace(layout, folder=located(path.parent))

    def parse(self, record: Record) -> Sequence[Row]:
        if atif.is_trajectory(record):
            prompt, response = sides(atif.messages(record))
            return [Row(prompt=prompt, response=response, extra=without(record, "steps"))]
        if "task_name" not in record:
            raise BadRecord("not a Harbor trial: it lacks task_name")
        stages, rewards = objects(record.get("step_results")), _rewards(record)
        folders = [f"steps/{_folder_name(stage)}/agent" for stage in stages] or ["agent"]
        extra = without(record, "task_name", "trial_name", "agent_result", "step_results")
        try:
            messages = [m for name in folders for m in atif.read(f"{self.layout.folder}/{name}")]
        except Unreadable as error:
            # The trial's reward counts, whatever has become of its text.
            messages, extra["trajectory_error"] = [], str(error)
        prompt, response = sides(messages)
        task, source = identifier(record["task_name"]), identifier(record.get("source"))
        agent = (at(record, "agent_info", "name"), at(record, "agent_info", "model_info", "name"))
        failure = identifier(at(record, "exception_info", "exception_type"))
        tokens = (at(stage, "agent_result", "n_output_tokens") for stage in stages or [record])
        row = Row(
            logged_group_id="/".join(str(part) for part in (source, task, *agent) if part),
            rollout_id=identifier(record.get("trial_name")),
            task_id=task,
            prompt=prompt,
            # An agent's first message may show the container's name, which differs in each trial.
            prompt_key=key(f"{source}/{task}"),
            response=response,
            reward=self.reward(rewards.get(_main(rewards)), "reward"),
            status="error" if failure and failure not in _LIMITS else "ok",
            finish_reason=_LIMITS.get(failure or ""),
            data_source=source,
            response_tokens=summed(tokens),
            components=without(rewards, "reward"),
            extra=extra,
        )
        return [row]


def _rewards(trial: Record) -> dict[str, float | None]:
    return numbers_in(at(trial, "verifier_result", "rewards"))


def _main(rewards: dict[str, float | None]) -> str:
    return "reward" if "reward" in rewards else next(iter(rewards), "")


def _folder_name(stage: Any) -> str:
    """A log never names a file outside its own folder."""
    return PurePath(str(stage.get("step_name"))).name.replace("..", "")


def _has_field(path: PurePath, name: str) -> bool:
    if not exists(located(path)):
        return False
    with opened(located(path)) as file:
        return f'"{name}"'.encode() in file.read(1 << 16)
