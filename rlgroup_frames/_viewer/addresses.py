"""Build each page's address. An address determines the whole page, and contains no secret."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._queries.browsing.lookups import make_id
from rlgroup_frames._secrets import mask_secrets


def page(path: str, **parameters: Any) -> str:
    # Mask first, because a URL-encoded secret can no longer be recognized.
    given = {name: mask_secrets(str(v)) for name, v in parameters.items() if v not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def rollouts(**parameters: Any) -> str:
    return page("/rollouts", **parameters)


def rollout(row: Mapping[str, Any], q: str | None = None) -> str:
    return page(f"/rollout/{make_id('rollout', row)}", step=row["step"], q=q)


def group(row: Mapping[str, Any], cited: str | None = None, q: str | None = None) -> str:
    return page(f"/group/{make_id('group', row)}", step=row["step"], cited=cited, q=q)


def prompt(row: Mapping[str, Any]) -> str | None:
    if row["task_id"] is not None:
        return page("/prompt", task=row["task_id"], source=row["data_source"])
    return page("/prompt", prompt=row["prompt_key"]) if row["prompt_key"] else None


def read_integer(parameters: Mapping[str, str], name: str) -> int | None:
    """Read an optional parameter as an integer."""
    text = parameters.get(name)
    if text is not None and not (text.removeprefix("-").isdecimal() and len(text) < 19):
        raise RlgroupError(f"`{name}` takes a whole number, not {text!r}.")
    return None if text is None else int(text)
