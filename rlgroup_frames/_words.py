"""Small helpers for writing sentences about data."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence

from rlgroup_frames._secrets import mask_secrets

# Control characters and direction overrides, with which log text could drive a terminal.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def pluralize(n: int, noun: str) -> str:
    """A count and its noun.

    >>> pluralize(1, "group"), pluralize(1200, "group")
    ('1 group', '1,200 groups')
    """
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


def list_some(items: Iterable[object], most: int = 4) -> str:
    """The first few items, and how many more there are."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def shorten(text: str, most: int) -> str:
    """Mask the secrets in a text, and then cut it to a length."""
    return cut_middle(mask_secrets(text), most)


def cut_middle(text: str, most: int) -> str:
    """Cut text to a length by dropping its middle, since answers tend to come at the end."""
    if len(text) <= most:
        return text
    tail = most // 3
    return f"{text[: most - tail - 3]} … {text[-tail:]}"


def shorten_around(text: str, marks: Sequence[str], most: int) -> str:
    """Mask secrets and cut text to a length, keeping the first of `marks` visible.

    >>> shorten_around("a" * 50 + "mark" + "b" * 50, ["mark"], 30)
    '… aaaaamarkbbbbbbbb … bbbbbbbbbb'
    """
    text = mask_secrets(text)
    place = text.find(marks[0]) if marks and len(text) > most else -1
    return (
        f"… {cut_middle(text[place - most // 6 :], most)}"
        if place > most // 3
        else cut_middle(text, most)
    )


def find_shared_start(texts: Sequence[str]) -> str:
    """What all the texts begin with."""
    return os.path.commonprefix(list(texts))  # noqa: RUF071 (these are not paths)


def shorten_id(name: str) -> str:
    """Shorten a hash-like id to its first 8 characters, which `rlgroup show` accepts."""
    digest = len(name) >= 32 and not name.strip("0123456789abcdef-")
    return name[:8] if digest else shorten(name, 60)


def make_printable(text: str) -> str:
    """Make text safe to show: mask its secrets, and escape its control characters."""
    return escape_controls(mask_secrets(text))


def escape_controls(text: str) -> str:
    """Replace each control character with its escape sequence."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def format_cell(value: object, quote: Callable[[str], str] = make_printable) -> str:
    """Format a value for a table cell."""
    if value is None:
        return "–"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value + 0.0:.4g}"
    if isinstance(value, list):
        return list_some((format_cell(item, quote) for item in value), 8)
    return quote(str(value))


def format_column_flags(columns: dict[str, str]) -> str:
    """Settings of `--column`, as they are typed in a shell.

    >>> format_column_flags({"step": "tick", "run_id": "model name"})
    "--column step=tick --column 'run_id=model name'"
    """
    return " ".join(f"--column {shlex.quote(f'{name}={how}')}" for name, how in columns.items())


def format_number(value: float) -> str:
    """A number in a sentence.

    >>> format_number(0.12345), format_number(1234.5), format_number(-0.0)
    ('0.123', '1,234', '0')
    """
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value + 0.0:.3g}"


def format_share(share: float) -> str:
    """A share in a sentence.

    >>> format_share(0.004), format_share(0.25)
    ('0.4%', '25%')
    """
    return f"{share:.1%}" if 0 < share < 0.0095 else f"{share:.0%}"
