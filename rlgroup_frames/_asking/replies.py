"""Get a reply to each request: from the cache, or else from the endpoint, a few at a time."""

import multiprocessing
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

from rlgroup_frames._asking.endpoint import Endpoint, NoReply
from rlgroup_frames._asking.wording import read_answer
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._words import pluralize, shorten

# Asking stops after this many failed requests in a row.
_MOST_FAILURES = 8
# It also stops if this many replies have come, and none has a YES or NO.
_MOST_UNUSABLE = 30


class _Line(msgspec.Struct):
    # A digest of the text that was sent.
    request: str
    reply: str


CACHE_FOLDER = "asked"


class Cache:
    """One model's replies to one question, in an append-only file."""

    def __init__(self, folder: Path, question: str, fields: Mapping[str, Any]) -> None:
        name = xxh3_128_hexdigest(msgspec.json.encode([question, fields], order="sorted"))
        self._path = folder / f"{name}.jsonl"
        self._replies: dict[str, str] = {}
        for text in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(msgspec.DecodeError, UnicodeDecodeError):  # an incomplete line
                line = msgspec.json.decode(text, type=_Line)
                self._replies[line.request] = line.reply
        if all(read_answer(reply) is None for reply in self._replies.values()):
            # No cached reply is usable. The server may have been fixed since, so ask again.
            self._replies.clear()

    def get(self, request: str) -> str | None:
        return self._replies.get(xxh3_128_hexdigest(request.encode()))

    def add(self, request: str, reply: str) -> None:
        line = _Line(xxh3_128_hexdigest(request.encode()), reply)
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            # The newline comes first, so that an incomplete earlier line cannot corrupt this one.
            file.write(b"\n" + msgspec.json.encode(line))
        self._replies[line.request] = reply


def forget_reasons(folder: Path) -> None:
    """Delete the cached replies, since they may quote the log."""
    for path in folder.glob(f"{'[0-9a-f]' * 32}.jsonl"):
        path.unlink()


@dataclass(frozen=True)
class Replies:
    # The reply to each request, or None if none came.
    texts: list[str | None]
    n_cached: int
    last_failure: str | None


def gather_replies(
    requests: Sequence[str],
    endpoint: Endpoint,
    cache: Cache,
    concurrency: int,
    advance: Callable[[int], None],
) -> Replies:
    """Get a reply to each request. Raises if over half have none, or no reply has a YES or NO."""
    known = [reply for reply in map(cache.get, requests) if reply is not None]
    missing = list(dict.fromkeys(text for text in requests if cache.get(text) is None))
    advance(len(requests) - len(missing))
    has_answer = any(read_answer(reply) is not None for reply in known)
    failure, n_failures, n_replies = None, 0, 0
    with closing(_send_all(missing, endpoint, concurrency)) as outcomes:
        for request, outcome in outcomes:
            advance(1)
            if isinstance(outcome, NoReply):
                failure, n_failures = str(outcome), n_failures + 1
            else:
                cache.add(request, outcome)
                n_failures, n_replies = 0, n_replies + 1
                has_answer = has_answer or read_answer(outcome) is not None
            if n_failures >= _MOST_FAILURES or (n_replies >= _MOST_UNUSABLE and not has_answer):
                break
    texts = list(map(cache.get, requests))
    got = [text for text in texts if text is not None]
    if got and not has_answer:
        raise RlgroupError(
            f"None of the {len(got):,} replies ends in YES or NO, so there is no rate. Try a "
            f"stronger model. One reply was: {shorten(got[0], 300)!r}"
        )
    if 2 * len(got) < len(requests):
        kept = " Those replies are cached. Run it again to continue." if got else ""
        raise RlgroupError(
            f"{endpoint.address} keeps failing: {failure}\n"
            f"It replied for {len(got):,} of {pluralize(len(requests), 'rollout')}.{kept}"
        )
    return Replies(texts, len(known), failure)


def _send_all(
    requests: list[str], endpoint: Endpoint, concurrency: int
) -> Generator[tuple[str, str | NoReply], None, None]:
    def send(request: str) -> tuple[str, str | NoReply]:
        try:
            return request, endpoint.complete(request)
        except NoReply as failure:
            return request, failure

    # Unlike an executor, this pool does not make Ctrl-C wait for the requests under way.
    with ThreadPool(concurrency) as pool:
        # Send the first request alone, so that a wrong address or key costs only one.
        for batch in (requests[:1], requests[1:]):
            outcomes, n_left = pool.imap_unordered(send, batch), len(batch)
            while n_left:
                # Once Polars is loaded, Ctrl-C does not end a wait that has no time limit.
                with suppress(multiprocessing.TimeoutError):
                    yield outcomes.next(timeout=0.2)
                    n_left -= 1
