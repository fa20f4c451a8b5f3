"""A proxy before the S3 server that holds up one chosen put, so that a test can act at an exact step of a command."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Lock
from urllib.parse import unquote, urlsplit

from harness.serving import serving
from harness.waiting import PATIENCE_SECONDS

HOP_BY_HOP_HEADERS = {"connection", "transfer-encoding"}


@dataclass
class Hold:
    path: str
    body: bytes
    puts_to_pass: int
    lands: bool = False
    reached: Event = field(default_factory=Event)
    decided: Event = field(default_factory=Event)

    def is_reached(self) -> bool:
        return self.reached.is_set()

    def release(self) -> None:
        self.lands = True
        self.decided.set()

    def drop(self) -> None:
        """The server never sees the put."""
        self.decided.set()


class Gate(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, server_endpoint: str) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.behind = urlsplit(server_endpoint).netloc
        self.holds: list[Hold] = []
        self._lock = Lock()

    def hold(self, path: str, body: bytes = b"", after: int = 0) -> Hold:
        """Of the puts whose path matches `path` and whose body has `body`, lets `after` pass and holds up the next."""
        self.holds.append(Hold(path, body, after))
        return self.holds[-1]

    def admits(self, path: str, body: bytes) -> bool:
        """Blocks while the put is held up."""
        with self._lock:
            hold = next(
                (h for h in self.holds if not h.is_reached() and re.search(h.path, path) and h.body in body), None
            )
            if hold is None:
                return True
            if hold.puts_to_pass:
                hold.puts_to_pass -= 1
                return True
            hold.reached.set()
        hold.decided.wait()
        return hold.lands


@contextmanager
def gate_before(server_endpoint: str) -> Iterator[Gate]:
    with serving(Gate(server_endpoint)) as gate:
        try:
            yield gate
        finally:
            for hold in gate.holds:
                hold.drop()


class _Handler(BaseHTTPRequestHandler):
    server: Gate

    def _forward(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT" and not self.server.admits(unquote(urlsplit(self.path).path), body):
            return
        with closing(HTTPConnection(self.server.behind, timeout=PATIENCE_SECONDS)) as connection:
            # The Host header stays the client's, since the signature covers it.
            connection.request(self.command, self.path, body or None, dict(self.headers))
            answer = connection.getresponse()
            content = answer.read()
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in HOP_BY_HOP_HEADERS:
                self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _forward
