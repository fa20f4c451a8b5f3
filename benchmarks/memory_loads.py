"""Measures the peak resident size of `lakeweir run --until-end` on loads that swell in memory.

    scripts/python benchmarks/memory_loads.py --binary target/release/lakeweir

  zstd        A backlog of 200,000 repetitive messages of 1.6 KB in 12 partitions, compressed by the producer.
  partitions  A backlog of 1 MB in each of 300 partitions.
  wide        60,000 messages with one field, for a schema with 400 more DECIMAL columns. Then `compact`.
  fat         One update to a file that deltalake wrote, with 12,000 rows of 25 KB that compress well. Then `compact`.

DuckDB checks each table. The exit status is 1 if a table is wrong or a peak is not below the limit.
"""

import json
import random
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow
from deltalake import write_deltalake

from bench import binary_parser, positive, workplace
from harness.kafka import Message, Topic
from harness.readers import query_with_duckdb
from harness.table import Table
from memory_bench import MemoryBench, print_heading


class Loads(MemoryBench):
    def zstd(self, table: Table) -> None:
        padding = json.dumps({f"attribute_{n}": "some repeated value" for n in range(40)})
        topic = self._fill(12, 200_000, padding, {"compression.type": "zstd"})
        self._measure("zstd", topic, table, {"schema": "id INT, token STRING"})
        check_ids(table, 200_000)

    def partitions(self, table: Table) -> None:
        topic = self._fill(300, 100_000, json.dumps("x" * 3000), {})
        self._measure("partitions", topic, table, {"schema": "id INT"})
        check_ids(table, 100_000)

    def wide(self, table: Table) -> None:
        topic = self.kafka.create_topic()
        topic.send(Message(None, b'{"id":%d}' % n) for n in range(60_000))
        schema = "id INT, " + ", ".join(f"c{n} DECIMAL(12,2)" for n in range(400))
        self._measure("wide", topic, table, {"schema": schema}, then_compact=True)
        check_ids(table, 60_000)

    def fat(self, table: Table) -> None:
        dice, rows, repeats = random.Random(1), 12_000, 800
        texts = [dice.randbytes(16).hex() * repeats for _ in range(rows)]
        write_deltalake(table.location, pyarrow.table({"id": range(rows), "body": texts}))
        topic = self.kafka.create_topic()
        topic.send([Message(None, b'{"id":1,"body":"short"}')])
        settings = {"schema": "id BIGINT, body STRING", "unique_key": ["id"], "start": "earliest"}
        self._measure("fat", topic, table, settings, then_compact=True)
        check_ids(table, rows)
        changed = query_with_duckdb(table, f"SELECT id, body FROM delta_scan(?) WHERE length(body) != {len(texts[0])}")
        if changed != [(1, "short")]:
            raise AssertionError(f"{len(changed):,} rows have changed their length, and not just the updated one")

    def _fill(self, partitions: int, records: int, padding: str, producer: Mapping[str, str]) -> Topic:
        topic, dice = self.kafka.create_topic(partitions=partitions), random.Random(1)
        sender = topic.sender({"linger.ms": 200, **producer})
        for partition in range(partitions):
            ids = range(partition, records, partitions)
            values = (f'{{"id":{n},"token":"{dice.randbytes(16).hex()}","padding":{padding}}}' for n in ids)
            sender.send(((None, value.encode()) for value in values), partition)
        return topic

    def _measure(
        self, name: str, topic: Topic, table: Table, settings: Mapping[str, Any], then_compact: bool = False
    ) -> None:
        lakeweir = self.lakeweir({"topics": [topic.name], "table": table.location, **settings})
        for command in [["run", "--until-end"], *([["compact"]] if then_compact else [])]:
            self.measure(f"{name:<12}{command[0]:<8}", lakeweir.command_line(*command))
        self.kafka.delete_topic(topic.name)


LOADS: dict[str, Callable[[Loads, Table], None]] = {
    load.__name__: load for load in (Loads.zstd, Loads.partitions, Loads.wide, Loads.fat)
}


def check_ids(table: Table, count: int) -> None:
    (found,) = query_with_duckdb(table, "SELECT count(*), count(DISTINCT id), min(id), max(id) FROM delta_scan(?)")
    if found != (expected := (count, count, 0, count - 1)):
        raise AssertionError(f"rows, ids, least id and greatest id are {found}, not {expected}")


def main() -> None:
    parser = binary_parser(__doc__)
    parser.add_argument("--only", choices=LOADS, help="(default: all)")
    parser.add_argument("--limit-mib", type=positive, default=256, help="memory_limit (default: %(default)s)")
    arguments = parser.parse_args()

    print_heading(arguments.limit_mib)
    with workplace() as place:
        loads = Loads(arguments.binary, arguments.limit_mib, *place)
        for name in [arguments.only] if arguments.only else LOADS:
            LOADS[name](loads, Table.local(loads.folder / name))
    loads.exit_with_verdict()


if __name__ == "__main__":
    main()
