"""A registry that takes schemas as Apicurio's converter registers them, and serves them as Confluent's does."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

from harness.serving import serving


class _Registry(HTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.ids: dict[str, int] = {}


@contextmanager
def apicurio_registry() -> Iterator[str]:
    """Gives its URL."""
    with serving(_Registry()) as registry:
        yield f"http://127.0.0.1:{registry.server_port}"


class _Handler(BaseHTTPRequestHandler):
    server: _Registry

    def do_POST(self) -> None:
        schema = self.rfile.read(int(self.headers["Content-Length"])).decode()
        number = self.server.ids.setdefault(schema, len(self.server.ids) + 1)
        artifact = self.headers["X-Registry-ArtifactId"]
        self._answer(HTTPStatus.OK, {"id": artifact, "version": str(number), "globalId": number, "contentId": number})

    def do_GET(self) -> None:
        schemas = {f"/schemas/ids/{number}": schema for schema, number in self.server.ids.items()}
        if schema := schemas.get(urlsplit(self.path).path):
            self._answer(HTTPStatus.OK, {"schema": schema})
        else:
            self._answer(HTTPStatus.NOT_FOUND, {"error_code": 40403, "message": "Schema not found"})

    def _answer(self, status: HTTPStatus, content: object) -> None:
        body = json.dumps(content).encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
