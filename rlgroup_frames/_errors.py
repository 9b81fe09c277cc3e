"""The exceptions that the package raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches

from rlgroup_frames._secrets import mask_secrets

_MOST_NAMES = 40


class RlgroupError(ValueError):
    """The request cannot be carried out. The message gives the cause and what to try."""

    def __init__(self, message: object = "") -> None:
        super().__init__(mask_secrets(str(message)))


class Unanswered(RlgroupError):
    """A question about the logs that the user must answer with flags.

    `flags` are the most likely answer. The example command puts them after `arguments`.
    """

    def __init__(self, question: str, arguments: str = "", flags: str = "") -> None:
        example = f"\nFor example:\n  rlgroup audit {arguments} {flags}" if flags else ""
        super().__init__(question + example)
        self.question, self.flags = question, flags


def make_unknown_error(kind: str, name: str, known: Iterable[str]) -> RlgroupError:
    """An error for a name that does not exist, with the nearest one that does."""
    names = list(known)
    if not names:
        return RlgroupError(f"Unknown {kind} {name!r}. There is none to choose from.")
    close = get_close_matches(name, names, n=1)
    some = ", ".join(names[:_MOST_NAMES])
    rest = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {some}{rest}."
    return RlgroupError(f"Unknown {kind} {name!r}. {hint}")
