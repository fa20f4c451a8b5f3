"""What is measured of one rival in one turn."""

from dataclasses import dataclass
from typing import NamedTuple


class Traffic(NamedTuple):
    """To a store. A local disk tells only what was written."""

    written_bytes: int
    read_bytes: int = 0
    requests: int = 0

    def since(self, before: "Traffic") -> "Traffic":
        return Traffic(*(now - then for now, then in zip(self, before, strict=True)))


@dataclass
class Run:
    """None stands for what does not apply to the rival."""

    seconds: float
    records: int | None = None
    cpu_seconds: float | None = None
    peak_bytes: int | None = None
    written_bytes: int | None = None
    read_bytes: int | None = None
    requests: int | None = None
    commits: int | None = None
    compactions: int | None = None
    draining_seconds: float | None = None
    """Until the last commit of records."""
    join_seconds: float | None = None
    keys: int | None = None
    index_bytes: float | None = None
    resident_bytes: int | None = None

    def with_traffic(self, traffic: Traffic) -> "Run":
        self.written_bytes = traffic.written_bytes
        if traffic.requests:
            self.read_bytes, self.requests = traffic.read_bytes, traffic.requests
        return self
