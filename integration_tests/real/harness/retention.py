"""Tables whose old files and log entries expire within a test."""

from harness.lakeweir import Lakeweir
from harness.table import Table
from harness.waiting import wait_until


def retention_properties(seconds: int) -> dict[str, str]:
    interval = f"interval {seconds} seconds"
    return {"delta.deletedFileRetentionDuration": interval, "delta.logRetentionDuration": interval}


def data_files(table: Table) -> list[str]:
    """The Parquet files in the folder, be they live or not."""
    return [path for path in table.list_files() if path.endswith(".parquet") and not path.startswith("_delta_log/")]


def oldest_entry(table: Table) -> int:
    names = [path.removeprefix("_delta_log/") for path in table.list_files() if path.startswith("_delta_log/")]
    return min(int(name.removesuffix(".json")) for name in names if name.endswith(".json"))


def compact_until_clean(lakeweir: Lakeweir, pipeline: str, *tables: Table) -> None:
    """Repeats `compact` until each table has lost its dead files and the start of its log.

    From then on it can be opened only through a checkpoint.
    """

    def clean() -> bool:
        lakeweir.call("compact", pipeline)
        return all(oldest_entry(table) > 0 and len(data_files(table)) == table.file_count() for table in tables)

    wait_until(clean, "vacuum and log clean-up to take all that has expired")
