"""Runs some rivals in turns, and compares each with the first of them within a turn."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from bench import Bench, machine, spread
from harness.kafka import Topic
from harness.lakeweir import Lakeweir
from harness.table import Table
from resource_usage import Usage, measure


class Timed(Protocol):
    @property
    def seconds(self) -> float: ...


Result = TypeVar("Result", bound=Timed)


def take_turns(
    rivals: Sequence[str], turns: int, run: Callable[[str], Result], *, warm_up: bool = True
) -> dict[str, list[Result]]:
    """They take turns in going first too. With `warm_up`, one more turn warms the caches, and is not counted."""
    runs: dict[str, list[Result]] = {rival: [] for rival in rivals}
    width = max(map(len, rivals)) + 2
    for turn in range(0 if warm_up else 1, turns + 1):
        print(f"Turn {turn}" if turn else "Warm-up")
        first = turn % len(rivals)
        for rival in [*rivals[first:], *rivals[:first]]:
            result = run(rival)
            print(f"  {rival:<{width}}{result.seconds:6.2f} s", flush=True)
            if turn:
                runs[rival].append(result)
    return runs


def ingest_flights(
    bench: Bench,
    binary: Path,
    topic: Topic,
    strategy: str,
    settings: dict[str, Any],
    registry: dict[str, Any] | None = None,
) -> Usage:
    """Times `run --until-end` into a new local table, which DuckDB then checks."""
    folder = bench.folder / "turn"
    table = Table.local(folder / "table")
    lakeweir = Lakeweir(binary, folder, bench.servers)
    if registry:
        lakeweir.schema_registry = registry
    lakeweir.configure(flights=bench.workload.pipeline(topic, table, strategy) | settings)
    usage = measure(lakeweir.command_line("run", "--until-end"))
    bench.workload.check(table, "DuckDB", strategy)
    shutil.rmtree(folder)
    return usage


def report(records: int, runs: dict[str, list[Usage]]) -> None:
    base, *others = runs
    print(f"\nMedian (least to most) of {len(runs[base])} turns, on {machine()}")
    print(f"{'':<10}{'records/s':<38}{'CPU seconds':<26}peak RSS, MiB")
    for rival, usages in runs.items():
        rate = spread([records / usage.seconds for usage in usages], ",.0f")
        cpu = spread([usage.cpu_seconds for usage in usages], ".2f")
        memory = spread([usage.peak_bytes / 2**20 for usage in usages], ",.0f")
        print(f"{rival:<10}{rate:<38}{cpu:<26}{memory}")
    print()
    for rival in others:
        pairs = list(zip(runs[base], runs[rival], strict=True))
        rate = spread([first.seconds / usage.seconds for first, usage in pairs], ".2f")
        cpu = spread([usage.cpu_seconds / first.cpu_seconds for first, usage in pairs], ".2f")
        print(f"{rival} / {base} within a turn: records/s {rate}, CPU seconds {cpu}")
