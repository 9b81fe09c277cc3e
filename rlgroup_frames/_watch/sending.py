"""Send alerts through Apprise. One that fails stays in the store, and is tried again."""

import logging
from collections.abc import Sequence
from typing import Any

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats.values import key
from rlgroup_frames._watch.memory import Unsent
from rlgroup_frames._words import clipped, printable

LOG = logging.getLogger("rlgroup_frames")
# The longest message to send, since chat services limit their length.
_MOST_CHARS = 900
# Chat services make links, markup and mentions of these, so their wide forms are sent.
_DEFUSED = str.maketrans({c: chr(ord(c) + 0xFEE0) for c in "<>@[]&`"})


class Targets:
    """The places to notify, each known by a digest of its URL."""

    def __init__(self, urls: Sequence[str], *, with_text: bool) -> None:
        self._with_text = with_text
        self._services = {key(url): _service(url, number) for number, url in enumerate(urls, 1)}
        self.names = list(self._services)

    def send(self, unsent: Unsent, name: str) -> bool:
        alert = unsent.alert
        run = clipped(alert.run_id or "the logs", 80)
        title = f"rlgroup {alert.severity}: {alert.check} in {run}"
        message = clipped(alert.message if self._with_text else unsent.summary, _MOST_CHARS)
        body = f"{run}: {message}\n{unsent.closing}".rstrip()
        is_sent = self._services[name].notify(
            title=_plain(title),
            body=_plain(body),
            body_format="text",
            notify_type="failure" if alert.severity == "error" else "warning",
        )
        if not is_sent:
            number = self.names.index(name) + 1
            LOG.warning(f"Notification {number} could not be sent. It is kept, and tried again.")
        return bool(is_sent)


def _service(url: str, number: int) -> Any:
    try:
        import apprise
    except ImportError:
        raise RlgroupError(
            "--notify needs the extra: pip install 'rlgroup-frames[notify]'"
        ) from None
    service = apprise.Apprise()
    # A plain web address is taken for a webhook, unless Apprise knows the service behind it.
    if not service.add(url) and not (url.startswith("http") and service.add(f"json{url[4:]}")):
        # The URL may hold a secret, so it is not repeated.
        raise RlgroupError(
            f"--notify URL {number} is not one that Apprise knows, such as json://HOST/PATH, "
            "slack://TOKEN or mailto://USER:PASSWORD@DOMAIN."
        )
    return service


def _plain(text: str) -> str:
    return printable(text).translate(_DEFUSED).replace("://", ":\u200b//")
