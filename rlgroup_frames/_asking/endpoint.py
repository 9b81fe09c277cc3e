"""A client for an OpenAI-compatible chat endpoint, with retries and clear errors."""

import logging
import os
import re
import ssl
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import httpx
import msgspec
import tenacity

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._secrets import MASK, mask_secrets
from rlgroup_frames._words import shorten

KEY_VARIABLE = "RLGROUP_API_KEY"
TRIES, FIRST_WAIT, LONGEST_WAIT = 6, 0.25, 60.0
_CONNECT_SECONDS = 5
# A shorter key is a placeholder such as EMPTY, and masking it would spoil ordinary words.
_SHORTEST_KEY = 8
_TOO_LONG = re.compile(r"(?i)context.(length|size|window)|too long|too many tokens|max_model_len")
_LOG = logging.getLogger("rlgroup_frames")


class NoReply(Exception):
    """One request failed, but others may still succeed. The message says why."""


class _Retryable(NoReply):
    """The same request may succeed later."""


class _Message(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class Endpoint:
    """A client that threads can share. `fields` go into every request's body."""

    def __init__(self, url: str, fields: Mapping[str, Any], timeout: float) -> None:
        self._url, self._fields, self._timeout = _parse_endpoint(url), fields, timeout
        self.address = str(self._url.copy_with(query=None))
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise RlgroupError(f"{KEY_VARIABLE} holds characters that cannot be sent in a header.")
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None),
            # Send the text only to the given address: use no proxy, and follow no redirect.
            trust_env=False,
            follow_redirects=False,
            verify=ssl.create_default_context(),
        )
        self._closed = threading.Event()
        self._was_reached = False
        self._paused_until = 0.0

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def complete(self, text: str) -> str:
        """Get the model's reply. Raises `NoReply`, or `RlgroupError` if asking should stop."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Retryable),
            stop=tenacity.stop_after_attempt(TRIES) | tenacity.stop_when_event_set(self._closed),
            wait=tenacity.wait_exponential(FIRST_WAIT) + tenacity.wait_random(0, FIRST_WAIT),
            sleep=tenacity.sleep_using_event(self._closed),
            reraise=True,
        )
        response = retrying(self._post, self._mask_key(text))
        try:
            choice = msgspec.json.decode(response.content, type=_Completion).choices[0]
        except (msgspec.DecodeError, UnicodeDecodeError, IndexError):
            raise NoReply(f"the reply is not a chat completion: {self._quote(response)}") from None
        if choice.finish_reason == "length":
            raise NoReply("the reply was cut off at the token limit (--param max_tokens=N)")
        return mask_secrets(self._mask_key(choice.message.content or ""))

    def _post(self, text: str) -> httpx.Response:
        while (pause := self._paused_until - time.monotonic()) > 0 and not self._closed.wait(pause):
            pass
        body = {**self._fields, "messages": [{"role": "user", "content": text}]}
        try:
            response = self._client.post(self._url, json=body)
        except httpx.ReadTimeout:
            raise NoReply(f"no reply came within {self._timeout:g} seconds (--timeout)") from None
        except httpx.RequestError as error:
            cause = self._mask_key(str(error)).rstrip(".") or type(error).__name__
            if self._was_reached or not isinstance(
                error, httpx.ConnectError | httpx.ConnectTimeout
            ):
                raise _Retryable(f"the connection failed: {cause}") from None
            raise RlgroupError(
                f"Could not connect to {self.address}: {cause}. Check --endpoint."
            ) from None
        self._was_reached = True
        if not response.is_success:
            self._pause(read_retry_after(response.headers.get("Retry-After", "")))
            raise self._explain(response)
        return response

    def _pause(self, seconds: float) -> None:
        """Make all threads wait, since a rate limit applies to all of them."""
        now = time.monotonic()
        if seconds >= 10 and self._paused_until < now:
            _LOG.warning(f"The endpoint asks for a pause. Waiting {seconds:.0f} seconds.")
        self._paused_until = max(self._paused_until, now + seconds)

    def _explain(self, response: httpx.Response) -> Exception:
        status = response.status_code
        said = f"HTTP {status}: {self._quote(response)}"
        if status in (408, 429) or (response.is_server_error and status != 501):
            return _Retryable(said)
        if status in (401, 403):
            verb = "refused the key in" if self._key else "may need a key. Set"
            advice = f"It {verb} {KEY_VARIABLE}."
        elif status in (404, 405, 501):
            advice = "Check --model and --endpoint. Most endpoints end in /v1."
        elif status < 400:
            advice = "Redirects are not followed. Give the final address as --endpoint."
        elif status == 413 or _TOO_LONG.search(response.text):
            advice = "A rollout does not fit the model's context. Lower --max-chars."
        else:
            return NoReply(said)
        return RlgroupError(f"{self.address} answered {said}\n{advice}")

    def _quote(self, response: httpx.Response) -> str:
        return " ".join(shorten(self._mask_key(response.text), 300).split()) or "(empty)"

    def _mask_key(self, text: str) -> str:
        return text.replace(self._key, MASK) if len(self._key) >= _SHORTEST_KEY else text


def read_retry_after(header: str) -> float:
    """The seconds to wait, from a number or a date, up to `LONGEST_WAIT`.

    >>> [read_retry_after(header) for header in ("2", "86400", "soon")]
    [2.0, 60.0, 0.0]
    """
    seconds = 0.0
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(header)
        seconds = mktime_tz(date) - time.time() if date else float(header)
    return min(seconds, LONGEST_WAIT) if seconds > 0 else 0.0


def _parse_endpoint(endpoint: str) -> httpx.URL:
    """Build the URL for chat completions. Errors do not quote `endpoint`: it may hold a secret."""
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(endpoint)
        if url.userinfo:
            raise RlgroupError(
                f"--endpoint must not contain a login. Put the key in {KEY_VARIABLE}."
            )
        if (
            url.scheme in ("http", "https")
            and url.host.encode("idna")
            and (url.port or 0) < 1 << 16
        ):
            return url.copy_with(path=f"{url.path.rstrip('/')}/chat/completions")
    raise RlgroupError("--endpoint is not a URL. Give one such as http://127.0.0.1:8000/v1.")
