"""What a benchmark stands on: its arguments, a working folder, the broker, an empty topic and the flights."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from flight_workload import FlightWorkload
from flights import write_stream
from harness.kafka import Kafka, Topic
from harness.servers import Servers


@dataclass
class Bench:
    folder: Path
    servers: Servers
    topic: Topic
    workload: FlightWorkload


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=_existing_file, required=True, help="a release build of lakeweir")
    parser.add_argument("--input", type=_existing_file, help="flights as JSON lines (default: what flights.py prints)")
    parser.add_argument("--partitions", type=positive, default=6, help="of the topic (default: %(default)s)")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


@contextmanager
def set_up(arguments: argparse.Namespace) -> Iterator[Bench]:
    """Starts the broker if need be, and leaves it running. After a failure the folder is kept, with its logs."""
    folder = Path(tempfile.mkdtemp(prefix="lakeweir-benchmark-"))
    try:
        path = arguments.input
        if path is None:
            path = folder / "flights.jsonl"
            with path.open("w") as output:
                write_stream(output)
        workload = FlightWorkload(path)
        if not workload.records:
            raise ValueError(f"{path} holds no flights")
        servers = Servers()
        servers.start("kafka")
        with closing(Kafka(servers.brokers)) as kafka:
            yield Bench(folder, servers, kafka.create_topic(partitions=arguments.partitions), workload)
    except BaseException:
        print(f"The logs and local tables are kept in {folder}", file=sys.stderr)
        raise
    shutil.rmtree(folder)


def _existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return Path(text)
