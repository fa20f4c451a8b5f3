"""An HTTP server in a thread of the test's own process."""

from collections.abc import Iterator
from contextlib import contextmanager
from http.server import HTTPServer
from threading import Thread
from typing import TypeVar

POLL_SECONDS = 0.05

Server = TypeVar("Server", bound=HTTPServer)


@contextmanager
def serving(server: Server) -> Iterator[Server]:
    """Closes the server afterwards."""
    with server:
        Thread(target=server.serve_forever, args=(POLL_SECONDS,)).start()
        try:
            yield server
        finally:
            server.shutdown()
