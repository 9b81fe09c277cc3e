"""Capture the rollouts of TRL's GRPO and RLOO trainers.

No callback receives them, so three private methods of the one trainer are wrapped. Each process
writes its own rows. The hook never talks to other ranks, so one that stops cannot hang the rest.
"""

import math
import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from rlgroup_frames.hooks._figures import CUT_OFF, Row, measure_flat_groups, measure_mismatch
from rlgroup_frames.hooks._recorder import Recorder, say

_GENERATE = "_generate_and_score_completions"
_REWARD = "_calculate_rewards"
_SCORE_TOKENS = "_get_per_token_logps_and_entropies"
_REFERENCES = ("reference", "solution", "ground_truth", "answer")


def attach(
    trainer: Any,
    out: str | os.PathLike[str],
    *,
    reference: str | None = None,
    tokens: bool = True,
    behaviors: bool = True,
    watch: bool = False,
    every: float = 60,
) -> None:
    """Log every rollout of a TRL trainer, and add metrics under `rlgroup/` to its own log.

    Call it in every process before `train`. It changes nothing in training and never raises.
    If it must stop, it logs one warning.

    Args:
        trainer: A `GRPOTrainer` or `RLOOTrainer`.
        out: The folder to append to, and later to audit. All processes must share it.
        reference: The dataset's column with the right answer. By default, the first of
            `reference`, `solution`, `ground_truth` and `answer` that it has.
        tokens: Also log token IDs, loss masks and log-probabilities.
        behaviors: Count the named behaviors, in a child process.
        watch: Run `watch` in a child process, and log its alerts as warnings. Its store is the
            folder `out` with `-audit` added to the name.
        every: How often the child processes check the log, in seconds.

    >>> import rlgroup_frames as rf
    >>> rf.attach(trainer, out="rollouts")  # doctest: +SKIP
    >>> trainer.train()  # doctest: +SKIP
    """
    rank = getattr(getattr(trainer, "accelerator", None), "process_index", 0)
    recorder = Recorder(
        out, rank=rank, tokens=tokens, behaviors=behaviors, watch=watch, every=every
    )
    if not all(hasattr(trainer, name) for name in (_GENERATE, _REWARD, _SCORE_TOKENS)):
        recorder.stop(f"{type(trainer).__name__} is not a supported GRPO or RLOO trainer")
    elif hasattr(trainer, "_rlgroup_hook"):
        say("This trainer already has the hook, which keeps its first settings.")
    elif not recorder.is_stopped:
        trainer._rlgroup_hook = _Hook(trainer, recorder, reference)


class _Hook:
    def __init__(self, trainer: Any, recorder: Recorder, reference: str | None) -> None:
        self.trainer, self.recorder = trainer, recorder
        self.references = (reference,) if reference else _REFERENCES
        # Each call of `train` makes a new state, and counts as a new job.
        self.state = None
        self.is_generating = False
        # What has been captured from the generation in progress.
        self.rewarded: tuple[Any, ...] = ()
        self.logprobs: list[Any] = []
        # The calls of `evaluate` in progress: each one's prefix for metrics, and its set's name.
        self.evaluations: list[tuple[str, str | None]] = []
        if hasattr(trainer, "evaluate"):
            self._wrap("evaluate", self._evaluate)
        self._wrap(_GENERATE, self._generate)
        self._wrap(_REWARD, self._reward)
        self._wrap(_SCORE_TOKENS, self._score_tokens)

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        method = getattr(self.trainer, name)
        wrapped = wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs))
        setattr(self.trainer, name, wrapped)

    def _evaluate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Given several sets, `evaluate` calls itself with each one's name added to its prefix."""
        names = ("eval_dataset", "ignore_keys", "metric_key_prefix")
        given = dict(zip(names, args, strict=False)) | kwargs
        dataset, prefix = given.get("eval_dataset"), str(given.get("metric_key_prefix", "eval"))
        name = dataset if isinstance(dataset, str) else None
        if name is None and self.evaluations:
            outer, name = self.evaluations[-1]
            name = prefix.removeprefix(outer).removeprefix("_") or name
        self.evaluations.append((prefix, name))
        try:
            return method(*args, **kwargs)
        finally:
            self.evaluations.pop()

    def _generate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Ranks synchronize within `method`, so all have chosen the folder before any appends.
        self.recorder.attempt(self._note_launch)
        self.is_generating = True
        try:
            output = method(*args, **kwargs)
            self.recorder.attempt(self._record, output)
            return output
        finally:
            self.is_generating, self.rewarded, self.logprobs = False, (), []

    def _reward(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        rewards = method(*args, **kwargs)
        # What reward functions gave to `log_extra` is cleared before the generation ends.
        logged = dict(getattr(self.trainer, "_pending_extra_logs", {}))
        self.rewarded = (*args, *kwargs.values(), rewards, logged)
        return rewards

    def _score_tokens(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if self.is_generating:
            self.logprobs.append(result)
        return result

    def _locate(self) -> tuple[int, str]:
        """A training batch has the step that first trains on it, as in TRL's own log."""
        done = self.trainer.state.global_step
        return (done + 1, "train") if self.trainer.model.training else (done, "validation")

    def _note_launch(self) -> None:
        if self.state is not self.trainer.state:
            self.state = self.trainer.state
            self.recorder.begin_launch(*self._locate())

    def _record(self, output: dict[str, Any]) -> None:
        trainer, (step, split) = self.trainer, self._locate()
        size = trainer.num_generations
        if split == "validation":
            size = getattr(trainer, "num_generations_eval", size)
        # The rewards cover all ranks, in rank order. Everything else covers only this rank.
        examples, prompts, completions, token_ids, by_function, logged = self.rewarded
        parts = [[None if math.isnan(x) else x for x in row] for row in by_function.tolist()]
        weights = trainer.reward_weights.tolist()
        totals = [_add_up(row, weights) for row in parts]
        # TRL keeps the job's own credentials out of its logs.
        redact = getattr(sys.modules.get("trl.trainer.utils"), "redact_secrets", lambda text: text)
        prompts, completions, logged = redact([prompts, completions, logged])
        batch = f"{split}-{step}-{self.recorder.batches}"
        first, rows = self.recorder.rank * len(prompts), []
        for n, generated in enumerate(self._read_tokens(output, token_ids)):
            place = first + n
            noted = {name: column[n] for name, column in logged.items() if n < len(column)}
            row = {
                "group_id": f"{batch}-g{place // size}",
                "rollout_id": f"{batch}-{place}",
                "prompt": prompts[n],
                "response": completions[n],
                "reward": totals[place],
                "components": dict(zip(trainer.reward_func_names, parts[place], strict=True)),
            }
            rows.append(row | self._read_fields(examples[n] | noted) | generated)
        if "old_logps" in output:
            self._shape_as_rloo(rows, output)
        self.recorder.append(step, split, rows)
        if split == "train" and self.recorder.rank == 0:
            self._report(rows, [totals[n : n + size] for n in range(0, len(totals), size)])

    def _read_fields(self, example: dict[str, Any]) -> Row:
        extra = {name: value for name, value in example.items() if name != "prompt"}
        if self.evaluations and (named := self.evaluations[-1][1]):
            extra["data_source" if extra.get("data_source") is None else "eval_dataset"] = named
        return {
            "reference": next((extra[name] for name in self.references if name in extra), None),
            "data_source": extra.pop("data_source", None),
            "task_id": extra.pop("task_id", None),
            "extra": extra,
        }

    def _read_tokens(self, output: dict[str, Any], token_ids: list[Any]) -> list[Row]:
        tokenizer = getattr(self.trainer.processing_class, "tokenizer", None)
        tokenizer = self.trainer.processing_class if tokenizer is None else tokenizer
        ends = {tokenizer.eos_token_id, tokenizer.pad_token_id}
        ends.update(getattr(self.trainer, "eos_token_ids", ()))
        mask, own = output["completion_mask"], output.get("tool_mask")
        is_rloo = "old_logps" in output
        padded = {
            "token_ids": output["completion_ids"],
            "loss_mask": mask if own is None else mask * own,
            "sampler_logprobs": output.get("sampling_per_token_logps"),
            "trainer_logprobs": self.logprobs[0][0]
            if is_rloo
            else output.get("old_per_token_logps"),
        }
        lists = {name: rows.tolist() for name, rows in padded.items() if rows is not None}
        prompt_lengths = output["prompt_mask"].sum(1).tolist()
        found = []
        for n, (ids, advantage) in enumerate(
            zip(token_ids, output["advantages"].tolist(), strict=True)
        ):
            row = {name: rows[n][: len(ids)] for name, rows in lists.items()}
            in_loss = sum(row["loss_mask"])
            facts = {
                "logged_advantage": advantage,
                "finish_reason": "stop" if ids[-1] in ends else "length",
                "masked": not in_loss,
                "prompt_tokens": prompt_lengths[n],
                "response_tokens": in_loss or len(ids),
            }
            found.append(facts | row)
        return found

    def _shape_as_rloo(self, rows: list[Row], output: dict[str, Any]) -> None:
        """Clip the rewards and subtract the KL penalty, as RLOO does before comparing siblings."""
        low, high = self.trainer.reward_clip_range or (-math.inf, math.inf)
        penalties = [0.0] * len(rows)
        if beta := self.trainer.beta:
            policy, frozen = (result[0] for result in self.logprobs)
            penalties = (-beta * ((policy - frozen) * output["completion_mask"]).sum(1)).tolist()
        for row, penalty in zip(rows, penalties, strict=True):
            if beta:
                row["components"]["kl_penalty"] = penalty
            if row["reward"] is not None:
                row["reward"] = min(max(row["reward"], low), high) + penalty

    def _report(self, rows: list[Row], groups: list[list[float | None]]) -> None:
        """At each logging step, TRL logs the mean of each list in `_metrics`."""
        metrics = self.trainer._metrics["train"]
        figures = measure_flat_groups(groups) | measure_mismatch(rows)
        if clipped := metrics.get("completions/clipped_ratio"):
            figures[CUT_OFF] = clipped[-1]
        for name, value in figures.items():
            metrics[name].append(value)
        for name, value in self.recorder.collect_news().items():
            metrics[name] = [value]


def _add_up(parts: list[float | None], weights: list[float]) -> float | None:
    """A function that returns None or NaN abstains. If all do, the rollout has no reward."""
    given = [part * weight for part, weight in zip(parts, weights, strict=True) if part is not None]
    return sum(given) if given else None
