"""The one exception that the package raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches

from rlgroup_frames._secrets import mask_secrets


class RlgroupError(ValueError):
    """The request cannot be carried out. The message gives the cause and what to try."""

    def __init__(self, message: object = "") -> None:
        super().__init__(mask_secrets(str(message)))


def unknown(kind: str, name: str, known: Iterable[str]) -> RlgroupError:
    """An error for a name that does not exist, with the nearest one that does."""
    names = list(known)
    close = get_close_matches(name, names, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names[:40])}."
    return RlgroupError(f"Unknown {kind} {name!r}. {hint}")
