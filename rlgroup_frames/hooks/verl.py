"""A verl plugin that captures the V1 trainer's rollouts. It is idle unless RLGROUP_OUT is set.

verl loads it in every process, while verl itself is still being imported. So it imports no
trainer, and waits until the driver does.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rlgroup_frames.hooks._figures import Figures, Row, measure_batch
from rlgroup_frames.hooks._recorder import OUT_VARIABLE, Recorder, number_turns
from rlgroup_frames.hooks._values import pick_numbers

_TENSORS = (
    *("prompts", "responses", "response_mask", "rm_scores", "token_level_rewards"),
    *("advantages", "rollout_log_probs", "old_log_probs"),
)
_OBJECTS = ("data_source", "reward_model", "extra_info", "extra_fields")

_get_recorder = cache(Recorder.from_environment)


def _wrap_trainer(module: Any) -> None:
    queue, step, validate = module.tq, module.PPOTrainer.step, module.PPOTrainer._validate

    def record_step(trainer: Any, batch: Any, metrics: Figures) -> None:
        tags = zip(batch.keys, batch.tags, strict=True)
        real = {key: tag for key, tag in tags if not tag.get("is_padding")}
        rows = _fetch_rows(trainer, queue, real, batch.partition_id)
        _get_recorder().append(trainer.global_steps, "train", rows)
        metrics.update(measure_batch(rows) | _get_recorder().collect_news())

    def record_validation(trainer: Any, given: dict[str, Any]) -> None:
        rows = _fetch_rows(trainer, queue, {k: {} for k in given["keys"]}, given["partition_id"])
        _get_recorder().append(trainer.global_steps, "validation", rows)

    @wraps(step)
    def recorded_step(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        batch = step(trainer, *args, **kwargs)
        _get_recorder().attempt(record_step, trainer, batch, (*args, kwargs.get("metrics"))[0])
        return batch

    @wraps(validate)
    def recorded_validation(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # Validation returns no batch, so each one is captured just before the queue clears it.
        module.tq = _WatchedQueue(
            queue, lambda given: _get_recorder().attempt(record_validation, trainer, given)
        )
        try:
            return validate(trainer, *args, **kwargs)
        finally:
            module.tq = queue

    module.PPOTrainer.step, module.PPOTrainer._validate = recorded_step, recorded_validation


def _wrap_legacy_trainer(module: Any) -> None:
    fit = module.RayPPOTrainer.fit

    @wraps(fit)
    def unrecorded_fit(*args: Any, **kwargs: Any) -> Any:
        _get_recorder().stop("it supports only verl's V1 trainer. Use trainer.rollout_data_dir")
        return fit(*args, **kwargs)

    module.RayPPOTrainer.fit = unrecorded_fit


class _WatchedQueue:
    """Wraps TransferQueue, and calls a function before anything is cleared from it."""

    def __init__(self, queue: Any, before_clearing: Callable[[dict[str, Any]], None]) -> None:
        self._queue, self._before_clearing = queue, before_clearing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def kv_clear(self, *args: Any, **kwargs: Any) -> Any:
        self._before_clearing(kwargs)
        return self._queue.kv_clear(*args, **kwargs)


def _fetch_rows(trainer: Any, queue: Any, tags: dict[str, Any], partition: str) -> list[Row]:
    keys = sorted(tags, key=_split_key)
    # The queue leaves out the fields that it lacks.
    data = queue.kv_batch_get(
        keys=keys, partition_id=partition, select_fields=[*_TENSORS, *_OBJECTS]
    )
    columns = {}
    for name in (*_TENSORS, *_OBJECTS):
        if (column := data.pop(name, None)) is not None:
            is_tensor = name in _TENSORS
            columns[name] = [t.tolist() for t in column.unbind()] if is_tensor else column.tolist()
    rows = [
        _make_row(trainer, key, tags[key], {name: column[n] for name, column in columns.items()})
        for n, key in enumerate(keys)
    ]
    number_turns(rows)
    return rows


def _split_key(key: str) -> tuple[str, int, int]:
    """A key's group, trajectory and output."""
    group, trajectory, output = key.rsplit("_", 2)
    return group, int(trajectory), int(output)


def _make_row(trainer: Any, key: str, tag: dict[str, Any], fields: dict[str, Any]) -> Row:
    group, trajectory, _ = _split_key(key)
    ids, mask = fields["responses"], fields["response_mask"]
    notes = (fields.get("extra_fields") or {}).get("reward_extra_info") or {}
    components, reward = pick_numbers(notes), sum(fields["rm_scores"])
    if "token_level_rewards" in fields:
        score, reward = reward, sum(fields["token_level_rewards"])
        components["kl_penalty"] = reward - score
    # Under a critic each token has its own advantage, and the rollout has none.
    advantages = [a for a, kept in zip(fields.get("advantages", ()), mask, strict=False) if kept]
    is_shared = advantages and (len(set(advantages)) == 1 or advantages[0] != advantages[0])
    sampler, own = fields.get("rollout_log_probs"), fields.get("old_log_probs")
    limit = trainer.config.actor_rollout_ref.rollout.response_length
    return {
        "group_id": group,
        "rollout_id": f"{group}_{trajectory}",
        "prompt": trainer.tokenizer.decode(fields["prompts"], skip_special_tokens=True),
        "response": trainer.tokenizer.decode(ids, skip_special_tokens=True),
        "reward": reward,
        "components": components,
        "reference": (fields.get("reward_model") or {}).get("ground_truth"),
        "data_source": fields.get("data_source"),
        "extra": {name: note for name, note in notes.items() if name not in components}
        | {"extra_info": fields.get("extra_info")},
        "logged_advantage": advantages[0] if is_shared else None,
        "finish_reason": "length" if len(ids) >= limit else "stop",
        "masked": not any(mask),
        "policy_version": tag.get("min_global_steps"),
        "prompt_tokens": len(fields["prompts"]),
        "response_tokens": int(sum(mask)) or len(ids),
        "token_ids": ids,
        "loss_mask": mask,
        "sampler_logprobs": sampler,
        # In bypass mode, verl's `old_log_probs` are only a copy of the sampler's.
        "trainer_logprobs": None if own == sampler else own,
    }


_WRAPPERS = {
    "verl.trainer.ppo.v1.trainer_base": _wrap_trainer,
    "verl.trainer.ppo.ray_trainer": _wrap_legacy_trainer,
}


class _TrainerFinder:
    """Finds a trainer's module as Python would, and wraps the trainer once that has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _WRAPPERS else None
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_wrap(module: ModuleType) -> None:
                run(module)
                _get_recorder().attempt(_WRAPPERS[name], module)

            spec.loader.exec_module = run_and_wrap  # type: ignore[method-assign]
        return spec


if os.environ.get(OUT_VARIABLE):
    sys.meta_path.insert(0, _TrainerFinder())
