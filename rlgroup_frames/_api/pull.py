"""Copy finished rollouts from a running server into an archive. Only GET requests are sent."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec
import tenacity

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._io.json_lines import parse_leniently
from rlgroup_frames._io.urls import to_local_path

Body = TypeVar("Body")
PAGE, TRIES, FIRST_WAIT = 500, 4, 0.5
_OPENING = b'{"rollout":'


class _Named(msgspec.Struct):
    rollout_id: str


class _Page(msgspec.Struct):
    items: list[_Named]
    next_after: int
    total_terminal: int


class _Detail(msgspec.Struct):
    rollout: msgspec.Raw


class _Line(msgspec.Struct):
    rollout: _Named


class _Gone(Exception):
    """The server answered 404."""


class _Failing(Exception):
    """The server can be reached, but answers with an error."""


@dataclass
class Pulled:
    saved: int = 0
    # In the archive before this pull.
    known: int = 0
    # Deleted between being listed and being read.
    vanished: int = 0
    # Finished, and deleted before being listed. An earlier pull may have saved them.
    deleted: int = 0
    # The server answered with an error each time.
    failed: list[str] = field(default_factory=list)


def pull(
    url: str, out: str | os.PathLike[str], *, key: str | None = None, timeout: float = 30
) -> dict[str, Any]:
    """Save the finished rollouts of an Agent Lightning server. The server is not changed.

    Args:
        url: The server's URL, such as `"http://127.0.0.1:8080"`.
        out: The JSON Lines file to append to. Only rollouts that it lacks are added, so you can
            repeat an interrupted pull.
        key: The server's API key.
        timeout: Seconds to wait for each request.

    Returns:
        A dictionary. `saved` counts the new rollouts, and `known` those already in `out`. The
        server deleted `vanished` rollouts during the pull, and `deleted` ones before it. `failed`
        lists the ids for which it kept returning errors.

    Raises:
        RlgroupError: If the server cannot be reached, or `out` exists and is not such an archive.

    >>> import rlgroup_frames as rf
    >>> rf.pull("http://127.0.0.1:8080", "rollouts.jsonl")["saved"]  # doctest: +SKIP
    128
    """
    archive = to_local_path(out)
    if not url.startswith(("http://", "https://")):
        raise RlgroupError(f"{url} is not a URL. Give one such as http://127.0.0.1:8080.")
    if key and not (key.isascii() and key.isprintable()):
        raise RlgroupError("AGL_KEY holds characters that cannot be sent in a header.")
    headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
    known = _read_archive(archive)
    result = Pulled(known=len(known))
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=timeout) as client:
            for name in _list_finished(client, result):
                if name not in known and (line := _fetch(client, name, result)):
                    archive.parent.mkdir(parents=True, exist_ok=True)
                    with archive.open("ab") as file:
                        file.write(line)
                    known.add(name)
                    result.saved += 1
    except (httpx.HTTPError, httpx.InvalidURL, _Failing) as error:
        kept = f" {result.saved:,} were saved; run it again to continue." if result.saved else ""
        cause = str(error).rstrip(".") or type(error).__name__
        raise RlgroupError(f"Could not pull rollouts from the server: {cause}.{kept}") from None
    except (_Gone, msgspec.DecodeError):
        raise RlgroupError("The server does not answer like Agent Lightning 1.0.") from None
    return asdict(result)


def _list_finished(client: httpx.Client, result: Pulled) -> Iterator[str]:
    """The ids of rollouts that had finished at the start. Deletions leave short or empty pages."""
    after, end = 0, None
    while end is None or after < end:
        page = _get(client, f"/api/rollouts/terminal?after={after}&limit={PAGE}", _Page)
        end = page.total_terminal if end is None else end
        if page.next_after <= after < end:
            raise _Failing("its list of rollouts ended early, so it may have restarted")
        result.deleted += page.next_after - after - len(page.items)
        yield from (item.rollout_id for item in page.items)
        after = page.next_after


def _fetch(client: httpx.Client, name: str, result: Pulled) -> bytes | None:
    path = f"/api/rollouts/{quote(name, safe='')}"
    try:
        rollout = _get(client, path, _Detail).rollout
        events = _get(client, f"{path}/events?include_routed_experts=false", list[msgspec.Raw])
    except _Gone:
        result.vanished += 1
        return None
    except _Failing:
        result.failed.append(name)
        if len(result.failed) > 10 + result.saved:
            raise
        return None
    # Keep the server's bytes, so that 1.0 does not become 1 and large integers stay exact.
    line = msgspec.json.encode({"rollout": rollout, "events": events})
    return line.replace(b"\n", b" ") + b"\n"


def _get(client: httpx.Client, path: str, shape: type[Body]) -> Body:
    def get_once() -> bytes:
        answer = client.get(path)
        if answer.status_code == 404:
            raise _Gone
        if answer.status_code in (401, 403):
            raise RlgroupError("The server refused the key. Set AGL_KEY to the server's key.")
        if answer.status_code in (408, 429) or answer.is_server_error:
            raise _Failing(f"it answers with HTTP {answer.status_code}")
        if not answer.is_success:
            raise RlgroupError(f"The server answered {path} with HTTP {answer.status_code}.")
        return answer.content

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((httpx.TransportError, _Failing)),
        stop=tenacity.stop_after_attempt(TRIES),
        wait=tenacity.wait_exponential(FIRST_WAIT),
        reraise=True,
    )
    return msgspec.json.decode(retrying(get_once), type=shape)


def _read_archive(archive: Path) -> set[str]:
    """Read the ids of the rollouts in an archive, and remove an incomplete last line."""
    if not archive.exists():
        return set()
    with archive.open("rb+") as file:
        if not _is_archive(file):
            raise RlgroupError(f"{archive} is not a rollout archive, so it was left untouched.")
        file.seek(0)
        return set(_read_ids(file))


def _is_archive(file: IO[bytes]) -> bool:
    """Whether the first complete record is a pulled rollout, and earlier lines start like one."""
    while opening := file.read(len(_OPENING)):
        if not _OPENING.startswith(opening):
            return False
        if isinstance(record := parse_leniently(opening + file.readline()), dict):
            rollout = record["rollout"]
            return "events" in record and isinstance(rollout, dict) and "rollout_id" in rollout
    return True


def _read_ids(file: IO[bytes]) -> Iterator[str]:
    for line in file:
        try:
            yield msgspec.convert(parse_leniently(line), _Line).rollout.rollout_id
        except msgspec.ValidationError:
            if not line.endswith(b"\n"):
                file.truncate(file.tell() - len(line))
        else:
            if not line.endswith(b"\n"):
                file.write(b"\n")
