"""What the first records of a table say about fields whose names leave doubt."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from rlgroup_frames._formats.components import numbers_in
from rlgroup_frames._formats.guessing.fields import (
    CONVERSATION,
    VERDICTS,
    aliases,
    candidates,
    nested_candidates,
    normal,
)
from rlgroup_frames._formats.guessing.wrappers import PARTS
from rlgroup_frames._formats.messages import POLICY, role_of
from rlgroup_frames._formats.nested import flattened, lookup
from rlgroup_frames._formats.values import as_json
from rlgroup_frames._io.records import Record, Unreadable
from rlgroup_frames._words import column_flags, listed

# These name a run or a step in some logs, and number a prompt's rollouts in others.
MAY_COUNT_SAMPLES = ["run", "iteration", "iter"]
NAMES_A_TIME = r"(?<![a-z])(time(?!_?step)|date|created)"
NAMES_NO_STEP = re.compile(f"worker|rank|gpu|shard|seed|node|{NAMES_A_TIME}", re.IGNORECASE)
_MAY_BE_NESTED = ["prompt", "response", "step", "logged_advantage", "finish_reason", "data_source"]
_MAY_BE_NESTED += ["prompt_tokens", "response_tokens"]
# Another model's prompt, response and tokens.
_JUDGE = re.compile(r"(judge|grader|critic|verifier|teacher|reward_model)\w*\.", re.IGNORECASE)


class Ambiguous(Unreadable):
    """The user must choose, so the file may not be passed over."""


def reward_field(names: list[str], sample: Sequence[Record]) -> str:
    totals, verdicts = candidates(names, aliases("reward")), candidates(names, VERDICTS)
    if len(totals + verdicts) > 1:
        totals = [name for name in totals if normal(name) != "scores"]  # the parts, as a rule
    options = totals + verdicts
    if totals and candidates(names, ["reward"]) == totals[:1]:
        # Our own name wins over a verdict, an equal field, or in a table with our group id.
        differing = [name for name in totals if _values(name, sample) != _values(totals[0], sample)]
        options = totals[:1] if "group_id" in names else totals[:1] + differing
    elif not totals and (nested := nested_rewards(flattened(sample[0]))):
        # Beside a verdict, only a field that is called a reward is one.
        options = nested if not verdicts or "reward" in nested[0].lower() else verdicts
    if len(options) > 1:
        raise Ambiguous(
            f"both {options[0]!r} and {options[1]!r} could be the reward; choose with "
            f"{_as_reward(options[0])} or {_as_reward(options[1])}"
        )
    if not options:
        raise Unreadable("no reward field")
    if all(parts := [numbers_in(record.get(options[0])) for record in sample]):
        if total := candidates(parts[0], ["total", "overall", "final", *aliases("reward")]):
            return f"{options[0]}.{total[0]}"
        fields = listed(f"{options[0]}.{name}" for name in parts[0])
        raise Ambiguous(
            f"its reward has parts ({fields}); {how_to_add(list(parts[0]), options[0])}, or choose "
            "one with --column reward=FIELD"
        )
    if _may_be_by_turn(options[0], sample):
        raise Ambiguous(
            f"{options[0]!r} could list a group's rewards or one rollout's turns; choose with "
            f"{_as_reward(options[0])} for a group, or {_as_reward(options[0] + '.-1')} for the "
            "last turn"
        )
    responses = candidates(sample[0], aliases("response"))[:1]
    if responses and all(_is_by_turn(record, options[0], responses[0]) for record in sample):
        raise Ambiguous(
            f"{options[0]!r} lists several rewards for one response; if they are its turns', take "
            f"the last with {_as_reward(options[0] + '.-1')}, and if they are parts, log their sum"
        )
    return options[0]


def _as_reward(field: str) -> str:
    return column_flags({"reward": field})


def _is_by_turn(record: Record, reward: str, response: str) -> bool:
    rewards = record.get(reward)
    return type(rewards) is list and len(rewards) > 1 and type(record.get(response)) is str


def _may_be_by_turn(field: str, sample: Sequence[Record]) -> bool:
    """Without text, a list of turns looks like a group, except that groups are of one size."""
    if candidates(sample[0], [*aliases("response"), *CONVERSATION]):
        return False
    lengths = Counter(len(value) for record in sample if type(value := record.get(field)) is list)
    has_turns = any(type(sample[0][name]) is list for name in filter(PARTS.search, sample[0]))
    is_uneven = 4 * max(lengths.values(), default=0) < 3 * lengths.total()
    return max(lengths, default=0) > 1 and (has_turns or is_uneven)


def nested_rewards(flat: Record) -> list[str]:
    """The likeliest reward inside a record's objects. Several are equally likely."""
    single = [name for name, value in flat.items() if type(value) is not list]  # not one a turn
    for word in [*aliases("reward"), *VERDICTS]:
        if found := nested_candidates(single, [word]):
            return found
    return []


def how_to_add(parts: list[str], holder: str | None = None) -> str:
    columns = column_flags({"reward": "none"} | ({"components": holder} if holder else {}))
    weights = shlex.quote(",".join(f"{name}=1" for name in parts))
    return f"add them up, with the trainer's weights, as in {columns} --reward-weights {weights}"


def nested_fields(sample: Sequence[Record], found: dict[str, str]) -> dict[str, str]:
    """Fields inside objects, such as `usage.completion_tokens`, for the columns not yet `found`."""
    flat, fields = flattened(sample[0]), dict[str, str]()
    if type(sample[0].get(found["reward"])) is list:
        return fields  # they would describe the whole group
    has_conversation = candidates(sample[0], CONVERSATION)
    for column in (column for column in _MAY_BE_NESTED if column not in found):
        is_text = column in ("prompt", "response")
        words = aliases(column) if column.endswith("_tokens") else [column]
        words += {"response": ["completion"], "logged_advantage": ["advantage"]}.get(column, [])
        names = [name for name in nested_candidates(flat, words) if not _JUDGE.search(name)]
        if is_text:  # and not a count, as in `tokens.prompt`
            names = [name for name in names if not isinstance(flat[name], int | float)]
        if column == "step":
            names = [name for name in names if not _counts_moves(name, sample)]
        if names and not (is_text and has_conversation):
            fields[column] = names[0]
    return fields


def _counts_moves(field: str, sample: Sequence[Record]) -> bool:
    """Whether a step is an episode's own: it goes up and down among a task's adjacent rollouts."""
    pairs = _among_neighbours(field, sample, same_task=True)
    falls = sum(type(a) is type(b) is int and b < a for a, b in pairs)
    return falls > len(pairs) / 5


def _counts_samples(field: str, sample: Sequence[Record]) -> bool:
    """Whether a field counts up through each task's adjacent rollouts, and then starts again."""
    within, between = (_among_neighbours(field, sample, same_task=same) for same in (True, False))
    if not between or len(within) < len(between):
        return False
    if not all(str(value).isdecimal() for pair in within + between for value in pair):
        return False
    counts_up = all(int(b) == int(a) + 1 for a, b in within)
    return counts_up and all(int(b) <= 1 for _, b in between)


def _among_neighbours(
    field: str, sample: Sequence[Record], *, same_task: bool
) -> list[tuple[Any, Any]]:
    """A field's values in each two adjacent records that have, or do not have, one task."""
    tasks = candidates(sample[0], [*aliases("group_id"), *aliases("task_id"), *aliases("prompt")])
    return [
        (lookup(a, field), lookup(b, field))
        for a, b in pairwise(sample)
        if tasks and (a.get(tasks[0]) == b.get(tasks[0])) == same_task
    ]


def response_in_text(sample: Sequence[Record], found: dict[str, str]) -> dict[str, str]:
    """A field called `text` or `content` is the response if siblings differ in it."""
    if normal(found.get("response", "answer")) != "answer" or candidates(sample[0], CONVERSATION):
        return {}
    for name in candidates(sample[0], ["text", "content"]):
        is_free = name not in found.values() and type(sample[0][name]) is str
        if is_free and _differs_among_siblings(name, sample):
            return {"response": name}
    return {}


def _differs_among_siblings(name: str, sample: Sequence[Record]) -> bool:
    """False also where rows have no prompt, or no siblings."""
    prompts = candidates(sample[0], aliases("prompt"))
    asked = _values(prompts[0], sample) if prompts else []
    return len(set(zip(asked, _values(name, sample), strict=False))) > len(set(asked))


def examples_in(conversations: list[Any]) -> int:
    """How many assistant messages open every conversation as examples. -1 means all but the last.

    The policy did not write a message that all conversations share before the user's words differ,
    nor one that all siblings share word for word.
    """
    if len(conversations) < 2 or not all(isinstance(c, list) and c for c in conversations):
        return 0
    shared = 0
    for messages in zip(*conversations, strict=False):
        if any(message != messages[0] for message in messages):
            if shared and all(role_of(message) == "user" for message in messages):
                return shared
            break
        shared += role_of(messages[0]) == POLICY
    roles = [list(map(role_of, conversation)) for conversation in conversations]
    if not all(r[-2:] == ["user", POLICY] and set(r) <= {"system", "user", POLICY} for r in roles):
        return 0
    if any(map(_uses_tools, (message for messages in conversations for message in messages))):
        return 0  # siblings often make the same call, and get the same result
    endings = defaultdict(list)
    for conversation in conversations:
        endings[as_json(conversation[:-1])].append(as_json(conversation[-1]))
    has_siblings = sum(len(same) for same in endings.values() if len(same) > 1)
    vary = any(len(set(same)) > 1 for same in endings.values())
    few_shot = vary and has_siblings >= len(conversations) - 1
    return -1 if few_shot and any(r.count(POLICY) > 1 for r in roles) else 0


def _uses_tools(message: Record) -> bool:
    blocks = message.get("content")
    kinds = [str(lookup(block, "type")) for block in blocks] if type(blocks) is list else []
    return bool(message.get("tool_calls")) or any(kind.startswith("tool") for kind in kinds)


def false_friends(names: list[str], sample: Sequence[Record]) -> list[str]:
    """Fields that bear a column's name, or one of its aliases, and plainly hold something else."""
    found = []
    # Beside a global step, `step` counts the steps of an episode.
    if candidates(names, ["global_step", "global_steps", "train_step", "training_step"]):
        found += candidates(names, ["step"])
    # A status that says "passed" is the verdict of a test, and its "failed" is no error.
    verdicts = {"pass", "passed", "correct", "incorrect", "wrong"}
    found += [
        n
        for n in candidates(names, ["status"])
        if verdicts & {v.lower() for v in _values(n, sample)}
    ]
    # An answer that siblings share while their rewards differ is the right one, not theirs.
    rewards = candidates(sample[0], [*aliases("reward"), *VERDICTS])
    if rewards and _differs_among_siblings(rewards[0], sample):
        answers = candidates(names, ["answer"])
        found += [name for name in answers if not _differs_among_siblings(name, sample)]
    counters = candidates(names, MAY_COUNT_SAMPLES)
    if not any(type(sample[0][name]) is list for name in rewards):  # else a record is a whole group
        found += [name for name in counters if _counts_samples(name, sample)]
    # `task` and `group` often name a dataset or an experiment, with many prompts each.
    for prompt in candidates(names, aliases("prompt"))[:1]:
        prompts = len(set(_values(prompt, sample)))
        for name in candidates(names, ["task", "group"]):
            if 3 * len(set(_values(name, sample))) <= prompts <= len(sample) / 2:
                found.append(name)
    return found


def _values(name: str, sample: Sequence[Record]) -> list[str]:
    return [str(record.get(name)) for record in sample]
