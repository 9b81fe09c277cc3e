"""Log functions for slime, which write its rollouts to the folder that RLGROUP_OUT names.

Both return False, so that slime's own logging continues.
"""

from functools import cache
from importlib import import_module
from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

from rlgroup_frames.hooks._figures import Figures, Row, measure_batch
from rlgroup_frames.hooks._recorder import Recorder, number_turns
from rlgroup_frames.hooks._values import pick_numbers, to_plain

_STATUS = {"completed": "ok", "truncated": "ok", "aborted": "error", "failed": "error"}
_FINISH = {"completed": "stop", "truncated": "length"}

_get_recorder = cache(Recorder.from_environment)


def log_rollouts(
    rollout_id: int, args: Any, samples: list[Any], metrics: Figures | None, seconds: float
) -> bool:
    """For `--custom-rollout-log-function-path`."""
    _get_recorder().attempt(_record_step, rollout_id, args, samples, metrics)
    return False


def log_evaluation(
    rollout_id: int, args: Any, datasets: dict[str, Any], metrics: Figures | None
) -> bool:
    """For `--custom-eval-rollout-log-function-path`."""
    _get_recorder().attempt(_record_evaluation, rollout_id, args, datasets)
    return False


def _record_step(step: int, args: Any, samples: list[Any], metrics: Figures | None) -> None:
    rows = [_make_row(sample, args.reward_key, f"{step}-", n) for n, sample in enumerate(samples)]
    number_turns(rows)
    _get_recorder().append(step, "train", rows)
    figures = measure_batch(rows) | _get_recorder().collect_news()
    if metrics is not None:
        metrics.update(figures)
        return
    own = import_module("slime.observability.rollout_metrics")
    figures["rollout/step"] = own.compute_rollout_step(args, step)
    own.logging_utils.log(args, figures, step_key="rollout/step")


def _record_evaluation(step: int, args: Any, datasets: dict[str, Any]) -> None:
    rows, key = [], args.eval_reward_key or args.reward_key
    for name, dataset in datasets.items():
        # Each dataset numbers its samples from 0, and gives them no group.
        prefix = f"validation-{step}-{_get_recorder().batches}-{name}-"
        prompts, groups = dict[str, int](), dict[str, int]()
        for n, sample in enumerate(dataset.get("samples") or ()):
            row = _make_row(sample, key, prefix, n)
            prompt = prompts.setdefault(_digest_prompt(sample), len(prompts))
            group = groups.setdefault(row["rollout_id"], prompt)
            rows.append(row | {"group_id": f"{prefix}g{group}", "data_source": name})
    if rows:
        number_turns(rows)
        _get_recorder().append(step, "validation", rows)


def _make_row(sample: Any, reward_key: str | None, prefix: str, place: int) -> Row:
    reward, notes = sample.reward, {}
    if isinstance(reward, dict):
        notes = dict(reward)
        reward = notes.pop(reward_key, None)
    components, metadata = pick_numbers(notes), sample.metadata or {}
    start = len(sample.tokens) - sample.response_length
    mask = [1] * sample.response_length if sample.loss_mask is None else sample.loss_mask
    mask, logprobs = list(map(int, mask)), sample.rollout_log_probs
    names = (getattr(sample, "rollout_id", None), sample.index, f"at{place}")
    versions = [int(version) for version in sample.weight_versions if str(version).isdecimal()]
    row = {
        "group_id": None if sample.group_index is None else str(sample.group_index),
        "rollout_id": prefix + str(next(name for name in names if name is not None)),
        "prompt": sample.prompt,
        "response": sample.response,
        "reward": None if reward is None else float(reward),
        "components": components,
        "reference": sample.label,
        "data_source": metadata.get("data_source"),
        "extra": {name: note for name, note in notes.items() if name not in components}
        | {"metadata": metadata},
        "status": _STATUS.get(sample.status.value),
        "finish_reason": _FINISH.get(sample.status.value),
        "masked": sample.remove_sample or (bool(mask) and not any(mask)),
        "policy_version": min(versions, default=None),
        "prompt_tokens": start if start > 0 else None,
        "response_tokens": sum(mask) or sample.response_length,
        "token_ids": list(map(int, sample.tokens[start:])) if start >= 0 else None,
        "loss_mask": mask,
        "sampler_logprobs": None if logprobs is None else list(map(float, logprobs)),
    }
    if any((sample.multimodal_inputs or {}).values()):
        row["prompt_key"] = _digest_prompt(sample)
    return row


def _digest_prompt(sample: Any) -> str:
    """A key for a prompt and its media. The same text with other images is another prompt."""
    return xxh3_128_hexdigest(
        msgspec.json.encode(to_plain([sample.prompt, sample.multimodal_inputs]))
    )
