"""Convert single logged values to numbers, ids and text, or raise `BadRecord`."""

import re
from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

_MISSING = {"", "null", "none", "n/a", "na", "#n/a", "-", "–", "—", "nil", "\\n"}
_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_SORTED = msgspec.json.Encoder(order="deterministic", enc_hook=str)
_SPLITS = dict.fromkeys(["train", "training"], "train") | dict.fromkeys(
    ["validation", "val", "valid", "eval", "evaluation", "test", "dev"], "validation"
)
_HELD_OUT = re.compile(r"(val|valid|validation|eval|test|dev|h[oe]ld[_\- ]?out|ood)([^a-z]|$)")
# What an id looks like, unlike a question or a formula.
ID = r"[A-Za-z0-9_./:#@|~-]{1,100}"
_PROSE = re.compile(r"(\s+\S+){3}|[?!]|[^\x00-\x7f]{8}|.{100}")


# Sums and differences of smaller ones still fit into 64 bits.
LARGEST_INTEGER = 2**62
# JSON as bytes, with fields in their logged order.
encode = msgspec.json.Encoder(enc_hook=str).encode


class BadRecord(Exception):
    """A record cannot be read. The message is the cause, and never quotes the log's text."""


def to_number(value: Any, field: str) -> float | None:
    """A number, a boolean, or either as text. Missing stays None.

    >>> [to_number(value, "reward") for value in (1, True, " 0,5", "n/a")]
    [1.0, 1.0, 0.5, None]
    """
    if value is None or type(value) is float:
        return value
    try:
        if isinstance(value, list) and len(value) == 1:
            return to_number(value[0], field)
        if not isinstance(value, str):
            return float(value)
        word = value.strip().lower().replace("−", "-")
        if word in _MISSING or word in _TRUTH:
            return _TRUTH.get(word)
        if word.endswith("%"):
            return float(word[:-1].replace(",", ".")) / 100
        if re.fullmatch(r"[-+]?\d{1,3}(,\d{3})+\.\d+", word):
            word = word.replace(",", "")
        return float(word.replace(",", ".").replace("_", "?"))
    except (TypeError, ValueError, OverflowError):
        raise BadRecord(f"{field} is {_describe_type(value)}, not a number") from None


def to_integer(value: Any, field: str) -> int | None:
    if type(value) is not int:
        if isinstance(value, str) and re.fullmatch(r"\d{1,3}([,\s]\d{3})+", value):
            value = re.sub(r"[,\s]", "", value)
        if isinstance(value, str):
            value = re.sub(r"(?i)^(global_?)?(step|iter)[_\- ]?(?=\d)", "", value)
        if isinstance(value, bool):
            raise BadRecord(f"{field} is a boolean, not a whole number")
        # pandas writes a missing integer as NaN.
        if (value := to_number(value, field)) is None or value != value:
            return None
        if not value.is_integer():
            raise BadRecord(f"{field} is not a whole number")
    if not -LARGEST_INTEGER < value < LARGEST_INTEGER:
        raise BadRecord(f"{field} is too large")
    return int(value)


def to_count(value: Any) -> int | None:
    """A count, or a list's length. A malformed one gives None, and does not reject the record."""
    try:
        return len(value) if isinstance(value, list) else to_integer(value, "")
    except BadRecord:
        return None


def to_id(value: Any) -> str | None:
    """An id as text. None, NaN and the empty string give None."""
    if isinstance(value, str):
        return value or None
    if value is None or value != value:
        return None
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return as_json(value) if isinstance(value, list | dict) else str(value)


class Encoded(str):
    """The JSON text of a value that was not a string."""


def to_string(value: Any) -> str | None:
    """Text as it is, and anything else as JSON."""
    return value if value is None or isinstance(value, str) else Encoded(as_json(value))


def as_json(value: Any) -> str:
    return _SORTED.encode(value).decode()


def hash_text(text: str) -> str:
    """A digest that does not depend on how the log escaped the text."""
    return xxh3_128_hexdigest(text.encode())


def mask_field_name(name: Any) -> Any:
    """A field's name, or its digest if the name is a sentence and so may be log text."""
    is_prose = isinstance(name, str) and _PROSE.search(name)
    return hash_texts(name) if is_prose else name


def hash_texts(value: Any) -> Any:
    """Replace all text in a value by digests, since any field may quote a prompt or response."""
    if isinstance(value, str):
        return hash_text(value)[:16] if value else value
    if isinstance(value, dict):
        return {mask_field_name(name): hash_texts(item) for name, item in value.items()}
    if isinstance(value, list):
        # A long list of integers may be token IDs, which can be decoded to text.
        tokens = len(value) > 8 and all(type(item) is int for item in value)
        return hash_text(str(value))[:16] if tokens else [hash_texts(item) for item in value]
    return None if isinstance(value, bytes) else value


def to_split(value: Any) -> str | None:
    if not isinstance(value, str):
        return None
    word = value.strip().lower()
    return _SPLITS.get(word) or ("validation" if _HELD_OUT.match(word) else None)


def name_ending(is_truncated: bool | None) -> str | None:
    """The finish reason for a log's `truncated` flag."""
    if is_truncated is None:
        return None
    return "length" if is_truncated else "stop"


def unwrap_single(value: Any) -> Any:
    """The item of a one-item list. Any other value stays as it is."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def to_logged_split(value: Any) -> str | None:
    """A split's logged name, or None if it is just a word for training or validation."""
    word = value.strip().lower() if isinstance(value, str) else ""
    return None if re.fullmatch(r"|train(ing)?|val(id(ation)?)?", word) else word


def to_finish_reason(value: Any) -> str | None:
    if not isinstance(value, str):
        return None
    truncated = value.lower() in ("length", "max_tokens", "max_output_tokens", "truncated")
    return "length" if truncated else value or None


def _describe_type(value: Any) -> str:
    names = {str: "text", list: "a list", dict: "an object", int: "out of range"}
    return names.get(type(value), f"of type {type(value).__name__}")
