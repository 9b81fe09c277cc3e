"""A stand-in for a chat endpoint, on 127.0.0.1."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def completion(content, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}
    return 200, {}, json.dumps({"choices": [choice]})


@contextmanager
def serving(reply):
    """Serve what `reply(request)` returns.

    That is the reply's text, or a tuple of status, headers and body, or None to hang up.
    """
    requests, lock = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            except (ValueError, ConnectionError):  # the client has given up
                return
            text = body["messages"][-1]["content"]
            with lock:
                request = SimpleNamespace(
                    number=len(requests),
                    earlier_tries=sum(other.text == text for other in requests),
                    path=self.path,
                    headers=self.headers,
                    body=body,
                    text=text,
                )
                requests.append(request)
            if (said := reply(request)) is None:
                return
            status, headers, content = completion(said) if isinstance(said, str) else said
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content.encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield SimpleNamespace(
                url=f"http://127.0.0.1:{server.server_port}/v1", requests=requests
            )
        finally:
            server.shutdown()
