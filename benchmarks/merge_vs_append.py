"""Compares how fast `merge` and `append` ingest the flights from Apache Kafka.

    scripts/python benchmarks/merge_vs_append.py --binary target/release/lakeweir

The topic is filled once. In each turn both strategies read all of it into a new local table, and they alternate in
going first. One turn warms the caches and is not counted. A run is `lakeweir run --until-end` from launch to exit,
joining the consumer group included. After each, DuckDB checks the table against the input.
"""

import os
import platform
import shutil
from pathlib import Path
from typing import Any

from bench import Bench, argument_parser, positive, set_up, spread
from harness.lakeweir import Lakeweir
from harness.table import Table
from resource_usage import Usage, measure

STRATEGIES = ("append", "merge")


def ingest(bench: Bench, binary: Path, strategy: str, settings: dict[str, Any]) -> Usage:
    folder = bench.folder / strategy
    table = Table.local(folder / "table")
    lakeweir = Lakeweir(binary, folder, bench.servers)
    lakeweir.configure(flights=bench.workload.pipeline(bench.topic, table, strategy) | settings)
    usage = measure(lakeweir.command_line("run", "--until-end"))
    bench.workload.check(table, "DuckDB", strategy)
    print(f"  {strategy:<6} {usage.seconds:6.2f} s, {table.version() + 1} log entries", flush=True)
    shutil.rmtree(folder)
    return usage


def report(records: int, runs: dict[str, list[Usage]]) -> None:
    print(f"\nMedian (least to most) of {len(runs['merge'])} turns, on {os.cpu_count()} {platform.machine()} cores")
    print(f"{'':<8}{'records/s':<38}{'CPU seconds':<26}peak RSS, MiB")
    for strategy, usages in runs.items():
        rate = spread([records / usage.seconds for usage in usages], ",.0f")
        cpu = spread([usage.cpu_seconds for usage in usages], ".2f")
        memory = spread([usage.peak_bytes / 2**20 for usage in usages], ",.0f")
        print(f"{strategy:<8}{rate:<38}{cpu:<26}{memory}")
    ratios = [append.seconds / merge.seconds for append, merge in zip(runs["append"], runs["merge"], strict=True)]
    print(f"\nmerge / append, records/s within a turn: {spread(ratios, '.2f')}")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--turns", type=positive, default=5, help="counted turns (default: %(default)s)")
    parser.add_argument("--commit-max-rows", type=positive, help="for both strategies (default: Lakeweir's)")
    arguments = parser.parse_args()
    settings = {"commit_max_rows": arguments.commit_max_rows} if arguments.commit_max_rows else {}

    with set_up(arguments) as bench:
        bench.topic.send(bench.workload.messages())
        print(f"{bench.workload.records:,} records in {bench.topic.partitions} partitions")
        runs: dict[str, list[Usage]] = {strategy: [] for strategy in STRATEGIES}
        for turn in range(arguments.turns + 1):
            print(f"Turn {turn}" if turn else "Warm-up")
            for strategy in reversed(STRATEGIES) if turn % 2 else STRATEGIES:
                usage = ingest(bench, arguments.binary, strategy, settings)
                if turn:
                    runs[strategy].append(usage)
        for strategy in STRATEGIES:
            print(f"Each {strategy} table held {bench.workload.expected(strategy)}")
        report(bench.workload.records, runs)


if __name__ == "__main__":
    main()
