"""Guess from a field's name whether it is a reward, or says that the task was solved."""

import re
from functools import lru_cache

_REWARD_LIKE = re.compile(r"reward|score|penalty|bonus|^format|_func$", re.IGNORECASE)
_NOT_A_COMPONENT = re.compile(
    r"^(ref|reference|baseline|mean|avg)_|_(ms|time|std|id)$"
    r"|^correct[_ ]?(answer|option|choice)(?!.*(reward|score|func))",
    re.IGNORECASE,
)
# A word boundary in camel case, as in ms-swift's `MathAccuracy`.
_NEW_WORD = r"(?-i:(?<=[a-z])(?=[A-Z]))"
OUTCOME = re.compile(
    rf"(^|[^a-z]|{_NEW_WORD})(acc|accuracy|correct|correctness|success|solved|passed|outcome"
    rf"|exact_match|em|check_answer)($|[^a-z]|{_NEW_WORD})",
    re.IGNORECASE,
)


@lru_cache(maxsize=4096)
def is_reward_like(name: str) -> bool:
    named = _REWARD_LIKE.search(name) or OUTCOME.search(name)
    return bool(named) and not _NOT_A_COMPONENT.search(name)


@lru_cache(maxsize=4096)
def may_be_component(name: str) -> bool:
    return not _NOT_A_COMPONENT.search(name)
