"""A stand-in for an S3 server that ignores conditional puts."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import md5
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

from harness.serving import serving


class OverwritingS3(ThreadingHTTPServer):
    """Takes every put, whatever `If-None-Match` says. Reads find nothing, as in a bucket with no table yet."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.paths: set[str] = set()
        self.ignored_conditions = 0


@contextmanager
def overwriting_s3() -> Iterator[OverwritingS3]:
    with serving(OverwritingS3()) as server:
        yield server


class _Handler(BaseHTTPRequestHandler):
    server: OverwritingS3

    def do_GET(self) -> None:
        if "list-type=2" in self.path:
            self._answer(HTTPStatus.OK, b"<ListBucketResult></ListBucketResult>")
        else:
            self._answer(HTTPStatus.NOT_FOUND)

    def do_HEAD(self) -> None:
        self._answer(HTTPStatus.NOT_FOUND)

    def do_PUT(self) -> None:
        tag = md5(self._body(), usedforsecurity=False).hexdigest()
        if self._path() in self.server.paths and "If-None-Match" in self.headers:
            self.server.ignored_conditions += 1
        self.server.paths.add(self._path())
        self._answer(HTTPStatus.OK, tag=tag)

    def do_DELETE(self) -> None:
        self.server.paths.discard(self._path())
        self._answer(HTTPStatus.NO_CONTENT)

    def do_POST(self) -> None:
        """Deletes a list of objects."""
        result = ElementTree.Element("DeleteResult")
        for key in ElementTree.fromstring(self._body()).iterfind(".//{*}Key"):
            self.server.paths.discard(f"{self._path().rstrip('/')}/{key.text}")
            ElementTree.SubElement(ElementTree.SubElement(result, "Deleted"), "Key").text = key.text
        self._answer(HTTPStatus.OK, ElementTree.tostring(result))

    def _path(self) -> str:
        return unquote(urlsplit(self.path).path)

    def _body(self) -> bytes:
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _answer(self, status: HTTPStatus, body: bytes = b"", tag: str | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if tag:
            self.send_header("ETag", f'"{tag}"')
        self.end_headers()
        self.wfile.write(body)
