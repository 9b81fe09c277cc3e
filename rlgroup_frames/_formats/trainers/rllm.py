"""rLLM's `episodes/{mode}_step_N_epoch_E/`: a file per episode, and a rollout per trajectory."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from rlgroup_frames._formats.base import Format, Row
from rlgroup_frames._formats.components import pick_numbers
from rlgroup_frames._formats.conversations import (
    join_histories,
    omit,
    pick_objects,
    split_conversation,
)
from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.places import Place
from rlgroup_frames._formats.values import BadRecord, hash_text, to_id, to_integer, to_string
from rlgroup_frames._io.records import Record, Skip

_FOLDER = re.compile(r"(?P<mode>\w+)_step_\d+_epoch_\d+")
_UNNAMED = "default_traj_name"
_ENDINGS = {
    "env_done": "stop",
    "max_response_length_exceeded": "length",
    "max_prompt_length_exceeded": "length",
}


class Rllm(Format):
    name = "rllm"
    estimator = "rllm/grpo"
    folders = r"episodes|\w+_step_\d+_epoch_\d+"

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        return record.keys() >= {"training_step", "episode_id", "task_hash", "trajectories"}

    @classmethod
    def side_file(cls, path: PurePath) -> str | None:
        if path.name == "batch_summary.json" and _FOLDER.fullmatch(path.parent.name):
            return "rLLM's summary of the episodes beside it"
        return None

    @classmethod
    def place(cls, path: PurePath) -> Place:
        where = super().place(path)
        if folder := _FOLDER.fullmatch(path.parent.name):
            return where._replace(split="train" if folder["mode"] == "train" else "validation")
        return where

    def parse(self, record: Record) -> Sequence[Row] | Skip:
        if not isinstance(record.get("episode_id"), str):
            raise BadRecord("not an rLLM episode: it lacks episode_id")
        if not (trajectories := pick_objects(record.get("trajectories"))):
            return Skip("episode without a trajectory")
        # As in the trainer, an unnamed trajectory is named by its position in the episode.
        named = [
            one | {"name": f"{_UNNAMED}_{n}"} if (one.get("name") or _UNNAMED) == _UNNAMED else one
            for n, one in enumerate(trajectories)
        ]
        return [self._make_row(record, named, place) for place in range(len(named))]

    def _make_row(self, episode: Record, siblings: list[Record], place: int) -> Row:
        trajectory = siblings[place]
        turns, agent = pick_objects(trajectory.get("steps")), trajectory.get("name")
        prompt, response = split_conversation(join_histories(map(_build_history, turns)))
        task, ending = f"{episode.get('task_hash')}/{agent}", episode.get("termination_reason")
        reward = trajectory.get("reward")
        if reward is None and turns:
            reward = turns[-1].get("reward")
        # These describe the whole episode, so they are components only if it has one trajectory.
        metrics = pick_numbers(episode.get("metrics")) | pick_numbers(
            {"is_correct": episode.get("is_correct")}
        )
        return Row(
            step=to_integer(episode.get("training_step"), "training_step"),
            logged_group_id=f"{episode['episode_id'].rsplit(':', 1)[0]}:{agent}",
            rollout_id=f"{episode['episode_id']}/{place}",
            task_id=task,
            prompt=prompt,
            # A later agent, such as a judge, is shown what the earlier ones wrote.
            prompt_key=None if agent == siblings[0].get("name") else hash_text(task),
            response=response,
            reward=self.reward(reward, "reward"),
            status="error" if ending == "error" else "ok",
            finish_reason=_ENDINGS.get(ending, ending) if isinstance(ending, str) else None,
            data_source=to_id(at(episode, "task", "data_source")),
            reference=to_string(at(episode, "task", "ground_truth")),
            components=metrics if len(siblings) == 1 else None,
            extra=omit(episode, "training_step", "trajectories")
            | omit(trajectory, "steps", "reward", "timing"),
        )


def _build_history(turn: Record) -> list[Record]:
    """The conversation up to and including a turn."""
    messages = pick_objects(turn.get("chat_completions"))
    if not messages and turn.get("observation") is not None:
        messages = [{"role": "user", "content": turn["observation"]}]
    answer = turn.get("model_response")
    if answer and (not messages or messages[-1].get("role") != "assistant"):
        messages.append({"role": "assistant", "content": answer})
    return messages
