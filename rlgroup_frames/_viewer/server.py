"""The viewer's socket and threads."""

import logging
import os
import secrets
import socket
from collections.abc import Callable
from threading import Thread
from typing import TYPE_CHECKING, Any, Self

from rlgroup_frames._errors import RlgroupError

if TYPE_CHECKING:
    from rlgroup_frames._viewer.site import Site

_HOST = "127.0.0.1"


class Viewer:
    """A running viewer, which `Run.view` starts. It stops at `close`, or with the process.

    Attributes:
        url: Its address. Anyone who has it and can reach the port can read the run.
    """

    def __init__(self, find_site: "Callable[[], Site]", port: int) -> None:
        from waitress.server import create_server

        from rlgroup_frames._viewer.app import make_app

        find_site()
        try:
            listener = socket.create_server((_HOST, port))
        except (OSError, OverflowError) as error:
            cause = (
                os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
            )
            raise RlgroupError(
                f"Cannot listen on port {port}: {cause}. Choose another with --port, or give "
                "--port 0 for a free one."
            ) from None
        token, port = secrets.token_hex(16), listener.getsockname()[1]
        self.url = f"http://{_HOST}:{port}/?token={token}"
        # Waitress warns whenever a request waits for a thread, which is harmless here.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        self._app = make_app(find_site, token, port)
        self._channels: dict[Any, Any] = {}
        self._server: Any = create_server(
            self._app, self._channels, sockets=[listener], max_request_body_size=1024
        )
        self._thread = Thread(target=self._server.run, name="rlgroup viewer", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Block until it is closed or interrupted."""
        while self._thread.is_alive():
            self._thread.join(1)  # on Windows, Ctrl-C cannot interrupt a wait without an end

    def close(self) -> None:
        """Stop serving, and free the port."""
        from waitress.wasyncore import close_all

        if self._channels:
            self._server.task_dispatcher.shutdown()
            self._server.trigger.pull_trigger(lambda: close_all(self._channels))
            self._thread.join(5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return self.url

    def _repr_html_(self) -> str:
        return f'<a href="{self.url}" target="_blank" rel="noreferrer">{self.url}</a>'
