"""Choose a table's fields by their scores, and ask the user where the choice is unclear."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from rlgroup_frames._formats.guessing.fields import (
    CONVERSATION,
    PARTS,
    find_turns_field,
    list_aliases,
    match_names,
    to_words,
)
from rlgroup_frames._formats.guessing.scoring import (
    ENOUGH,
    LAST_RESORT,
    Scores,
    as_numbers,
    score_name,
)
from rlgroup_frames._formats.messages import POLICY, get_role
from rlgroup_frames._formats.nested import lookup
from rlgroup_frames._formats.values import as_json, mask_field_name
from rlgroup_frames._io.records import Record, Unreadable
from rlgroup_frames._words import format_column_flags, format_number, list_some

NAMES_A_TIME = r"(?<![a-z])(time(?!_?step)|date|created)"
NAMES_NO_STEP = re.compile(f"worker|rank|gpu|shard|seed|node|{NAMES_A_TIME}", re.IGNORECASE)
# Roles are filled in this order, because the first three determine which rows are siblings.
_ROLES = ["prompt", "group_id", "task_id", "response", "step", "run_id", "data_source", "status"]
_ROLES += ["logged_advantage", "finish_reason", "prompt_tokens", "response_tokens"]


class Question(Unreadable):
    """A file that can be read once the user has answered. `flags` are the likeliest answer."""

    def __init__(self, message: str, flags: str = "") -> None:
        super().__init__(message)
        self.flags = flags


class Ambiguous(Question):
    """A question that must be answered: the file holds rollouts, so it may not be skipped."""


def choose_fields(
    sample: Sequence[Record], given: dict[str, str], *, path_has_step: bool
) -> tuple[dict[str, str], list[str]]:
    """The best field for each role, and the fields that have a role's name but do not fit it."""
    scores, chosen, plain = Scores(sample, given), dict[str, str](), list[str]()
    if "reward" not in given:
        chosen["reward"] = scores.taken["reward"] = _choose_reward(scores)
    is_group = type(lookup(sample[0], (given | chosen)["reward"])) is list
    has_conversation = bool(match_names(scores.values, CONVERSATION))
    for role in (role for role in _ROLES if role not in given):
        ranked, is_text = scores.rank(role), role in ("prompt", "response")
        plain += [p for p in match_names(ranked, list_aliases(role)) if ranked[p] < ENOUGH]
        if (is_text and has_conversation) or (role == "step" and path_has_step):
            least = 2.5 if is_text else 2
            ranked = {p: n for p, n in ranked.items() if score_name(role, p) > least}
        if role == "prompt" and match_names(scores.values, list_aliases("task_id")):
            ranked = {p: n for p, n in ranked.items() if score_name(role, p) > 1}
        if is_group and role == "response":  # skip a single response, such as the group's best
            ranked = {
                p: n
                for p, n in ranked.items()
                if score_name(role, p) > 2.5 or list in map(type, scores.values[p])
            }
        if is_group and not is_text and role != "step":  # nested fields describe the whole group
            ranked = {p: n for p, n in ranked.items() if "." not in p}
        if best := next((path for path, points in ranked.items() if points >= ENOUGH), None):
            chosen[role] = scores.taken[role] = best
        if role == "response" and best:
            _refuse_two_responses(best, ranked, scores)
    is_answered = is_group or has_conversation or "response" in given | chosen
    if not is_answered and (episode := find_turns_field(sample[0])):
        chosen["response"] = episode
    turns = list(filter(scores.counts_turns, match_names(plain, ["step"])))
    turns = turns or scores.list_part_counters()
    if turns and "turn" not in given and not match_names(scores.values, list_aliases("turn")):
        chosen["turn"] = turns[0]
    if "reward" in chosen and not has_conversation:
        _refuse_turns(scores, chosen["reward"])
    return chosen, plain


def _choose_reward(scores: Scores) -> str:
    ranked = scores.rank("reward")
    if not (best := next(iter(ranked), "")):
        raise Unreadable("no reward field")
    rivals = [path for path in ranked if path == best or _is_rival(path, best, ranked, scores)]
    is_weak = score_name("reward", best) == LAST_RESORT and ranked[best] <= ENOUGH
    if is_weak:
        rivals = list(dict.fromkeys([*rivals, *scores.list_measures()]))
    if len(rivals) == 1 and ranked[best] >= ENOUGH:
        return best
    holders = {path.rpartition(".")[0] for path in rivals}
    offer, flags = list_with_examples(rivals, scores.values), format_column_flags({"reward": best})
    if len(rivals) == 1 or is_weak:
        raise Question(f"no reward field; it could be {offer}. Name it, as with {flags}", flags)
    if len(holders) == 1 and all(score_name("reward", path) < 2.5 for path in rivals):
        adding = suggest_sum([path.rpartition(".")[2] for path in rivals], holders.pop())
        raise Ambiguous(
            f"it has several rewards and no total: {offer}. If they are components, add them up "
            f"with the trainer's weights, as in {adding}. Otherwise choose one, as with {flags}",
            adding if "reward" in to_words(best) and ranked[rivals[-1]] < ranked[best] else flags,
        )
    choices = " or ".join(format_column_flags({"reward": path}) for path in rivals[:4])
    raise Ambiguous(f"each of {offer} could be the reward; choose with {choices}", flags)


def _is_rival(path: str, best: str, ranked: dict[str, float], scores: Scores) -> bool:
    """Whether a field is about as likely to be the reward as the best one, with other values."""
    gap, holder = ranked[best] - ranked[path], path.rpartition(".")[0]
    if gap >= 1 or ranked[path] <= 1 or (best == "reward" and "group_id" in scores.values):
        return False
    if not as_numbers(scores.values[path]) or (gap and score_name("reward", path) == LAST_RESORT):
        return False
    is_constant = gap and scores.varies(best) and not scores.varies(path)
    if is_constant and ranked[best] >= 2.5 and "reward" not in to_words(path):
        return False
    is_elsewhere = holder not in ("", best.rpartition(".")[0])
    if gap and is_elsewhere and ("reward" in to_words(best) or "reward" not in to_words(path)):
        return False
    return ranked[best] < 2.5 or as_numbers(scores.values[path]) != as_numbers(scores.values[best])


def _refuse_two_responses(best: str, ranked: dict[str, float], scores: Scores) -> None:
    """Ask if fields such as `sft_response` and `grpo_response` hold two models' rollouts."""
    ours = to_words(best).split()
    for path, points in ranked.items():
        theirs = to_words(path).split()
        is_pair = len(ours) == len(theirs) > 1 and ours[-1] == theirs[-1] != "answer"
        is_pair &= not {"raw", "full"} & {*ours, *theirs}
        if is_pair and ranked[best] - points < 0.2 and scores.values[path] != scores.values[best]:
            one, other = (format_column_flags({"response": name}) for name in (best, path))
            raise Ambiguous(f"two fields could be the response; choose with {one} or {other}", one)


def _refuse_turns(scores: Scores, reward: str) -> None:
    """Ask if a list of rewards may have one per turn. Groups, unlike episodes, have one size."""
    lengths = Counter(len(value) for value in scores.values[reward] if type(value) is list)
    group, last = (
        format_column_flags({"reward": reward}),
        format_column_flags({"reward": f"{reward}.-1"}),
    )
    if max(lengths, default=0) < 2:
        return
    if response := scores.taken.get("response"):
        if all(type(value) is str for value in scores.values[response]):
            raise Ambiguous(
                f"{reward!r} lists several rewards for one response. If there is one per turn, "
                f"take the last with {last}. If they are components, log their sum",
                last,
            )
        return
    has_turns = any(type(v[0]) is list for path, v in scores.values.items() if PARTS.search(path))
    if has_turns or 4 * max(lengths.values()) < 3 * lengths.total():
        raise Ambiguous(
            f"{reward!r} could list the rewards of a group, or of one rollout's turns; choose "
            f"with {group} for a group, or {last} for the last turn",
            group,
        )


def list_with_examples(paths: Sequence[str], values: dict[str, list[Any]]) -> str:
    """Numeric fields, each with one of its values."""
    return list_some(
        (f"{mask_field_name(path)} (e.g. {_show_example(values[path])})" for path in paths), 6
    )


def _show_example(values: list[Any]) -> str:
    if bool in map(type, values):
        return as_json(True in values)
    return format_number(max(numbers)) if (numbers := as_numbers(values)) else "null"


def suggest_sum(parts: list[str], holder: str = "") -> str:
    """The flags that make the reward the sum of some components."""
    columns = format_column_flags({"reward": "none"} | ({"components": holder} if holder else {}))
    return f"{columns} --reward-weights {shlex.quote(','.join(f'{name}=1' for name in parts))}"


def count_examples(conversations: list[Any]) -> int:
    """How many assistant messages are few-shot examples. -1 means all but the last.

    A message is an example if all conversations share it before the user's messages differ, or if
    all siblings share it word for word.
    """
    if len(conversations) < 2 or not all(isinstance(c, list) and c for c in conversations):
        return 0
    shared = 0
    for messages in zip(*conversations, strict=False):
        if any(message != messages[0] for message in messages):
            if shared and all(get_role(message) == "user" for message in messages):
                return shared
            break
        shared += get_role(messages[0]) == POLICY
    roles = [list(map(get_role, conversation)) for conversation in conversations]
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
