"""Send alerts through Apprise. One that fails stays in the store, and is tried again."""

import logging
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats.values import hash_text
from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._watch.memory import Unsent
from rlgroup_frames._words import cut_middle, make_printable, shorten

LOG = logging.getLogger("rlgroup_frames")
# The longest message to send, since chat services limit their length.
_MOST_CHARS = 900
# Chat services turn these into links, markup and mentions, so send their full-width look-alikes.
_HARMLESS_FORMS = str.maketrans({c: chr(ord(c) + 0xFEE0) for c in "<>@[]&"} | {"`": "'"})


class Targets:
    """The places to notify, each known by a digest of its URL."""

    def __init__(self, urls: Sequence[str], *, with_text: bool) -> None:
        self._with_text = with_text
        self._services = {
            hash_text(url): _make_service(url, number) for number, url in enumerate(urls, 1)
        }
        self.names = list(self._services)

    def send(self, unsent: Unsent, name: str) -> bool:
        from apprise import LogCapture

        alert = unsent.alert
        run = shorten(alert.run_id or "the logs", 80)
        title = f"rlgroup {alert.severity}: {alert.check} in {run}"
        message = mask_secrets(alert.message if self._with_text else unsent.summary)
        body = f"{run}: {message}\n{unsent.closing}".rstrip()
        capture = LogCapture(level=logging.WARNING, fmt="%(message)s")  # type: ignore[no-untyped-call]
        with capture as warnings:
            is_sent = self._services[name].notify(
                title=_disarm_markup(title),
                body=cut_middle(_disarm_markup(body), _MOST_CHARS),
                body_format="text",
                notify_type="failure" if alert.severity == "error" else "warning",
            )
            reason = make_printable(shorten(" ".join(warnings.getvalue().split()), 200))
        if not is_sent:
            number = self.names.index(name) + 1
            kept = f"Notification {number} could not be sent. It will be tried again."
            LOG.warning(f"{kept} {reason}".rstrip())
        return bool(is_sent)


def _make_service(url: str, number: int) -> Any:
    try:
        import apprise
    except ImportError:
        raise RlgroupError(
            "--notify needs the extra: pip install 'rlgroup-frames[notify]'"
        ) from None
    service = apprise.Apprise()
    # A plain web address is treated as a webhook, unless Apprise knows the service behind it.
    if not service.add(url) and not (
        url.startswith("http") and service.add(_convert_to_webhook(url))
    ):
        # The URL may hold a secret, so it is not repeated.
        raise RlgroupError(
            f"--notify URL {number} is not one that Apprise knows, such as json://HOST/PATH, "
            "slack://TOKEN or mailto://USER:PASSWORD@DOMAIN."
        )
    return service


def _convert_to_webhook(url: str) -> str:
    """An Apprise JSON URL. Apprise forwards only the parameters that start with a dash.

    >>> _convert_to_webhook("https://host/hook?token=a%2Fb")
    'jsons://host/hook?-token=a%2Fb'
    """
    address, mark, query = url.removeprefix("http").partition("?")
    passed = [(f"-{name}", value) for name, value in parse_qsl(query, keep_blank_values=True)]
    return f"json{address}{mark}{urlencode(passed, quote_via=quote)}"


def _disarm_markup(text: str) -> str:
    return make_printable(text).translate(_HARMLESS_FORMS).replace("://", ":\u200b//")
