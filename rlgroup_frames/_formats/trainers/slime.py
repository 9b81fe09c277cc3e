"""The `--save-debug-rollout-data` and `--dump-details` files of slime, and of its fork Miles.

Samples that share a rollout are its turns, and the rollout gets the last turn's reward. If user
code divides a score among the turns, the log shows only each turn's share, not the whole score.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.components import pick_numbers
from rlgroup_frames._formats.conversations import omit
from rlgroup_frames._formats.inline import mark_turns
from rlgroup_frames._formats.messages import POLICY, Transcript, to_text
from rlgroup_frames._formats.nested import at, to_list
from rlgroup_frames._formats.token_lists import TokenLists, as_ids, as_logprobs, as_mask, line_up
from rlgroup_frames._formats.tokens import hash_tokens, starts_twice
from rlgroup_frames._formats.values import (
    BadRecord,
    as_json,
    hash_text,
    to_count,
    to_id,
    to_integer,
    to_number,
    to_string,
)
from rlgroup_frames._io.files import exists, to_location
from rlgroup_frames._io.records import Record, Unreadable
from rlgroup_frames._words import list_some
from rlgroup_frames.schema._made_up_ids import make_id

_STATUS = {"completed": "ok", "truncated": "ok", "aborted": "error", "failed": "error"}
_FINISH = {"completed": "stop", "truncated": "length"}
_PER_TOKEN = ("loss_mask", "rollout_log_probs", "teacher_log_probs")
# What Miles writes beside `rollout_data/`.
_REPEATED = re.compile(
    r"trajectory/(eval_)?\d+\.jsonl|dashboard_columns/rollout_(eval_)?\d+\.parquet"
    r"|train_data/\d+_\d+\.pt"
)


class _Sample(NamedTuple):
    """A row, with the facts that `finish` needs about it."""

    row: Row
    line: int
    # The rollout that it is a segment of.
    rollout: str | None
    # The prompt's images, videos and sounds, by kind.
    media: dict[str, list[Any]]
    # Whether a tool or the environment wrote part of the response.
    has_replies: bool


class Slime(Format):
    name = "slime"
    estimator = "slime/grpo"
    caveats: ClassVar = {
        "uneven batches": "Some prompts have more samples than others. slime (but not Miles) then "
        "normalizes over the whole batch, so flat groups are trained on too, and its advantages "
        "differ from those shown here. Train with --dump-details to log them."
    }

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        return record.keys() >= {"dump_id", "response_length", "reward"} or cls.is_update(record)

    @classmethod
    def is_update(cls, record: Record) -> bool:
        return record.keys() >= {"dump_id", "rollout_position", "rewards"}

    @classmethod
    def side_file(cls, path: PurePath) -> str | None:
        repeats = _REPEATED.fullmatch(f"{path.parent.name}/{path.name}")
        if repeats and exists(to_location(path.parent.parent / "rollout_data")):
            return "it repeats the rollouts of rollout_data"
        return None

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        if cls.is_update(sample[0]):
            return replace(layout, split="train", whole=True, updates=True, fields={})
        rewards = [pick_numbers(record.get("reward")) for record in sample]
        if "reward" not in layout.fields and (
            unclear := [r for r in rewards if r and not _guess_reward_key(r)]
        ):
            fields = list_some(f"reward.{name}" for name in unclear[0])
            raise Unreadable(
                f"its reward has several fields ({fields}); choose one with --column reward=FIELD"
            )
        return replace(layout, split=layout.split or "train", whole=True)

    @cached_property
    def _samples(self) -> list[_Sample]:
        return []

    @cached_property
    def _trained(self) -> list[tuple[Row, Any]]:
        """The updates, each with its reward before normalization."""
        return []

    def parse(self, record: Record) -> Sequence[Row]:
        return [self._parse_update(record) if self.layout.updates else self._parse_sample(record)]

    def finish(self) -> None:
        _join_segments(self._samples, self.layout)
        _key_prompts(self._samples)
        # Without normalization, as under PPO, `rewards` holds plain rewards, not advantages.
        if all(row.logged_advantage == raw for row, raw in self._trained):
            for row, _ in self._trained:
                row.logged_advantage = None

    def _parse_update(self, record: Record) -> Row:
        """A sample of `train_data/`, whose `rewards` is the normalized reward."""
        position = to_integer(record.get("rollout_position"), "rollout_position")
        if position is None:
            raise BadRecord("it lacks rollout_position, so its rollout is unknown")
        row = Row(
            step=to_count(record.get("dump_id")),
            rollout_id=str(position + 1),
            logged_advantage=to_number(record.get("rewards"), "rewards"),
        )
        if record.get("log_probs"):
            generated = to_count(record.get("response_lengths"))
            row.token_lists = _read_lists(record, record.get("tokens"), generated)
        self._trained.append((row, record.get("raw_reward")))
        return row

    def _parse_sample(self, record: Record) -> Row:
        pop = record.pop
        reward, status = pop("reward", None), to_string(pop("status", None)) or ""
        components = pick_numbers(reward)
        if isinstance(reward, dict) and (name := _guess_reward_key(components)):
            record["reward"] = {k: v for k, v in reward.items() if k not in components} or None
            reward = components.pop(name)
        tokens = to_list(pop("tokens", None), "tokens")
        generated = to_count(pop("response_length", None))
        start = len(tokens) - (generated or 0)
        versions = _list_versions(to_list(pop("weight_versions", None), "weight_versions"))
        group, adapter = to_id(pop("group_index", None)), at(record, "adapter", "name")
        mask = to_list(record.get("loss_mask"), "loss_mask")
        row = Row(
            step=to_count(pop("dump_id", None)),
            logged_group_id=f"{adapter}/{group}" if adapter and group else group,
            # Evaluation numbers its samples from 0 again for each dataset.
            rollout_id=to_id(pop("index", None)) if self.layout.split == "train" else None,
            prompt=to_text(pop("prompt", None), "user"),
            response=to_text(pop("response", None), "assistant"),
            reward=self.reward(reward, "reward"),
            status=_STATUS.get(status),
            finish_reason=_FINISH.get(status),
            reference=to_string(pop("label", None)),
            data_source=to_id(at(record, "metadata", "data_source") or adapter),
            prompt_tokens=start if start > 0 else None,
            response_tokens=generated,
            response_key=hash_tokens(tokens[start:]) if start > 0 else None,
            double_start=starts_twice(tokens),
            policy_version=min((v for v in versions if v is not None), default=None),
            masked=bool(pop("remove_sample", None)) or (bool(mask) and not any(mask)),
            components=components,
            extra=omit(record, *_PER_TOKEN),
        )
        _read_mask(row, mask)
        row.token_lists = _read_lists(record, tokens, generated)
        given = record.get("multimodal_inputs")
        media = {
            kind: items if isinstance(items, list) else [items]
            for kind, items in (given.items() if isinstance(given, dict) else ())
            if items
        }
        rollout = to_id(record.get("rollout_id")) or row.rollout_id
        has_replies = any(mask) and not all(mask)
        self._samples.append(_Sample(row, self.cursor.line, rollout, media, has_replies))
        return row


def _read_lists(record: Record, tokens: Any, generated: int | None) -> TokenLists | None:
    """`tokens` is the whole sequence, and the other lists cover the response."""
    ids = as_ids(tokens) if isinstance(tokens, list) else None
    if not generated or not ids or generated > len(ids):
        return None
    mask = as_mask(record.get("loss_mask") or record.get("loss_masks") or [1] * generated)
    sampler, trainer = (
        as_logprobs(record.get(name)) for name in ("rollout_log_probs", "log_probs")
    )
    return line_up(None if mask is None else mask[-generated:], sampler, trainer, ids[-generated:])


def _list_versions(logged: list[Any]) -> Iterator[int | None]:
    """Miles logs a list of spans for each call, and slime one version."""
    for call in logged:
        for span in call if isinstance(call, list) else [call]:
            yield to_count(span.get("version") if isinstance(span, dict) else span)


def _join_segments(samples: list[_Sample], layout: Layout) -> None:
    """Make the samples that share a rollout its turns."""
    rollouts = defaultdict[tuple[str | None, str, int], list[_Sample]](list)
    previous, changes = None, 0
    for sample in samples:
        # Evaluation reuses ids across datasets, so there only consecutive samples belong together.
        changes += layout.split != "train" and sample.rollout != previous
        previous = sample.rollout
        if sample.rollout is not None:
            rollouts[sample.row.logged_group_id, sample.rollout, changes].append(sample)
    for (_, name, _), segments in rollouts.items():
        rows = [segment.row for segment in segments]
        if layout.split == "train":
            for row in rows:
                row.rollout_id = name
        distinct = {(row.prompt, row.prompt_tokens, row.response, row.response_key) for row in rows}
        if len(distinct) < 2:
            continue  # identical samples are duplicates, not turns
        masked = all(row.masked for row in rows)
        versions = [row.policy_version for row in rows if row.policy_version is not None]
        for turn, row in enumerate(rows):
            row.rollout_id = row.rollout_id or make_id(layout.name, segments[-1].line)
            row.turn, row.masked, row.policy_version = turn, masked, min(versions, default=None)


def _key_prompts(samples: list[_Sample]) -> None:
    """Include the media in the prompt's key: the same text with other images is another prompt."""
    # An environment's replies may add images. Then only the first is sure to be the prompt's.
    most = 1 if any(sample.has_replies for sample in samples) else None
    for sample in samples:
        if sample.media:
            shown = {kind: items[:most] for kind, items in sample.media.items()}
            sample.row.prompt_key = hash_text(f"{sample.row.prompt}\0{as_json(shown)}")


def _read_mask(row: Row, mask: list[Any]) -> None:
    """The mask covers the response alone, and has zeros where a tool or the environment spoke."""
    if not any(mask) or row.response_tokens is None:
        return
    beyond = max(0, len(mask) - row.response_tokens)
    row.prompt_loss_tokens = sum(map(bool, mask[:beyond]))
    row.response_tokens, row.foreign_loss_tokens = sum(map(bool, mask[beyond:])), 0
    said = mark_turns(row.response, row.prompt) if type(row.response) is str else row.response
    if isinstance(said, Transcript) and all(mask[beyond:]):
        others = sum(span.length for span in said.spans if span.role not in (POLICY, None))
        row.foreign_loss_tokens = math.ceil(row.response_tokens * others / (len(said) or 1))
        row.response_tokens -= row.foreign_loss_tokens


def _guess_reward_key(parts: Record) -> str | None:
    """The field of a reward dictionary that slime's `reward_key` most likely selects."""
    names = list(parts) if len(parts) == 1 else [n for n in ("score", "reward") if n in parts]
    return names[0] if len(names) == 1 else None
