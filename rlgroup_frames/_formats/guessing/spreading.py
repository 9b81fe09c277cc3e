"""Split a record that holds a whole group or batch, as lists with an item per rollout."""

from typing import Any

from rlgroup_frames._formats.messages import get_role
from rlgroup_frames._formats.nested import lookup
from rlgroup_frames._formats.values import BadRecord
from rlgroup_frames._io.records import Record

_PER_ROLLOUT = ("response", "logged_advantage", "finish_reason")


def holds_several(record: Record, fields: dict[str, str], *, has_conversation: bool) -> bool:
    """Whether its rewards are those of several rollouts, and not of one rollout's turns."""
    rewards, responses = (lookup(record, fields.get(c, "")) for c in ("reward", "response"))
    if type(rewards) is not list or not rewards:
        return False
    if len(rewards) == 1:
        return type(rewards[0]) is list
    if "response" not in fields:
        return not has_conversation
    return type(responses) is list and not _is_conversation(responses, len(rewards))


def spread(record: Record, fields: dict[str, str]) -> tuple[list[Record], bool]:
    """One record for each rollout, and whether they all have the same task."""
    n = len(lookup(record, fields["reward"]))
    for field in filter(None, map(fields.get, _PER_ROLLOUT)):
        if type(value := lookup(record, field)) is list and len(value) != n:
            raise BadRecord(f"{field} has {len(value)} items for {n} rewards")
    record = record | _repeat_prompts(record, fields.get("prompt", ""), n)
    names = {name for name, value in record.items() if type(value) is list and len(value) == n}
    response = fields.get("response")
    names = {name for name in names if name == response or get_role(record[name][0]) is None}
    tasks = [fields[c] for c in ("prompt", "task_id", "group_id") if fields.get(c) in names]
    if not tasks:
        names.discard(fields.get("reference", ""))  # several accepted answers
    is_group = all(item == record[name][0] for name in tasks for item in record[name])
    names |= {f.partition(".")[0] for c, f in fields.items() if c in ("reward", *_PER_ROLLOUT)}
    names &= record.keys()
    return [record | {k: _pick_item(record[k], i, n) for k in names} for i in range(n)], is_group


def _pick_item(value: Any, place: int, n: int) -> Any:
    """One rollout's item of a list, or of each list in an object."""
    if type(value) is dict:
        return {name: _pick_item(inner, place, n) for name, inner in value.items()}
    return value[place] if type(value) is list and len(value) == n else value


def _repeat_prompts(record: Record, field: str, n: int) -> Record:
    """Repeat each prompt for its responses, if a batch lists it only once."""
    prompts = record.get(field)
    if not field.lower().endswith("s") or not isinstance(prompts, list):
        return {}
    if not 0 < len(prompts) < n or get_role(prompts[0]):
        return {}
    if n % len(prompts):
        raise BadRecord(f"{field} has {len(prompts)} items for {n} rewards")
    lists = {name: v for name, v in record.items() if type(v) is list and len(v) == len(prompts)}
    times = n // len(prompts)
    return {name: [item for item in v for _ in range(times)] for name, v in lists.items()}


def _is_conversation(responses: list[Any], n_rewards: int) -> bool:
    return len(responses) != n_rewards and any(map(get_role, responses))
