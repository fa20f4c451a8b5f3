"""`refresh` rebuilds a table from its topic, and says first what that costs."""

from decimal import Decimal
from pathlib import Path

import pytest
from deltalake import write_deltalake

from advice import advised, expect_stop
from harness.readers import agreed_rows
from harness.table import Table
from stock import Level, as_arrow, ingest, levels, messages, pipeline, scaled, scaling, stored, tombstones, unreadable

BY_REVISION = {"partition_by": ["revision"]}


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("table", ["local", "s3"], indirect=True)
def test_a_new_transform_reaches_the_old_rows_in_one_commit(lakeweir, topic, table):
    lakeweir.configure(stock=pipeline(topic, table, "merge"))
    topic.send([*messages(levels(range(10), 2)), unreadable(0), *tombstones([9])])
    ingest(lakeweir, topic, levels([1], 3))
    version = table.version()
    lakeweir.configure(stock=pipeline(topic, table, "merge", transform=scaling(10)))

    (result,) = lakeweir.results("refresh", "--yes")

    assert (result["version"], table.version()) == (version + 1, version + 1)
    assert (result["rows_before"], result["rows"], result["dead_letters"]) == (9, 9, 1)
    assert table.offsets(topic) == topic.end_offsets()
    assert agreed_rows(table.dead_letters, "offset") == [(10,)]
    assert not [path for path in Table(f"{table.location}_lakeweir", table.storage).list_files() if "refresh/" in path]

    # The delete is still remembered, so the first record is stale.
    ingest(lakeweir, topic, levels([9], 1) + levels([2], 3))
    assert stored(table) == scaled(levels([0], 2) + levels([1, 2], 3) + levels(range(3, 9), 2), 10)


def test_a_changed_key(lakeweir, topic, table):
    lakeweir.configure(stock=pipeline(topic, table, "merge"))
    ingest(lakeweir, topic, levels(range(3)) + levels([0], 2))
    lakeweir.configure(stock=pipeline(topic, table, "merge", unique_key=["sku", "revision"]))

    lakeweir.paste(advised(expect_stop(lakeweir, "unique_key"), "refresh") + " --yes")
    ingest(lakeweir, topic, [Level(0, 1, 50)])

    assert stored(table) == [Level(0, 1, 50), *levels([0], 2), *levels([1, 2])]


def test_a_changed_type(lakeweir, topic, table):
    lakeweir.configure(stock=pipeline(topic, table, "merge"))
    ingest(lakeweir, topic, [Level(1, 1, 8), Level(2, 1, 2.5)])
    assert agreed_rows(table.dead_letters, "offset") == [(1,)]
    lakeweir.configure(stock=pipeline(topic, table, "merge", schema="sku BIGINT, revision INT, quantity DECIMAL(6,1)"))
    assert "refresh" in lakeweir.run_until_end(status=2)

    assert "DECIMAL(6,1)" in lakeweir.call("refresh", "--yes").stderr
    ingest(lakeweir, topic, [Level(3, 1, 0.5)])

    assert stored(table) == [(1, 1, Decimal(8)), (2, 1, Decimal("2.5")), (3, 1, Decimal("0.5"))]
    assert agreed_rows(table.dead_letters, "offset") == []


@pytest.mark.parametrize(("before", "after"), [({}, BY_REVISION), (BY_REVISION, {})], ids=["gained", "dropped"])
def test_a_changed_partitioning(lakeweir, topic, table, before, after):
    lakeweir.configure(stock=pipeline(topic, table, "merge", **before))
    ingest(lakeweir, topic, levels(range(3)) + levels([0], 2))
    lakeweir.configure(stock=pipeline(topic, table, "merge", **after))

    lakeweir.call("refresh", "--yes")
    ingest(lakeweir, topic, levels([1], 2))

    assert table.delta().metadata().partition_columns == after.get("partition_by", [])
    assert stored(table) == levels([0, 1], 2) + levels([2])


@pytest.mark.parametrize("cause", ["expired", "foreign"])
def test_history_is_lost_only_when_asked(lakeweir, topic, table, cause):
    lakeweir.configure(stock=pipeline(topic, table, "merge"))
    if cause == "expired":
        ingest(lakeweir, topic, levels(range(5)))
        topic.delete_records_before(2)
    else:
        ingest(lakeweir, topic, levels(range(2, 5)))
        write_deltalake(table.location, as_arrow(levels(range(2))), mode="append", schema_mode="merge")
    version = table.version()

    refusal = lakeweir.call("refresh", "--yes", status=1).stderr

    assert "2 rows would be lost" in refusal
    assert "--discard-history" in refusal
    assert table.version() == version

    assert "History is discarded: 2 rows" in lakeweir.call("refresh", "--discard-history", "--yes").stderr
    assert stored(table) == levels(range(2, 5))


def test_records_that_expired_after_they_were_superseded_are_no_history(lakeweir, topic, table):
    lakeweir.configure(stock=pipeline(topic, table, "merge"))
    ingest(lakeweir, topic, levels(range(3)) + levels(range(3), 2))
    topic.delete_records_before(3)
    lakeweir.configure(stock=pipeline(topic, table, "merge", transform=scaling(10)))

    lakeweir.call("refresh", "--yes")

    assert stored(table) == scaled(levels(range(3), 2), 10)


@pytest.mark.parametrize(("flags", "status"), [(["--dry-run"], 0), ([], 2)], ids=["dry-run", "unconfirmed"])
def test_nothing_is_written_without_consent(lakeweir, topic, table, flags, status):
    lakeweir.configure(stock=pipeline(topic, table, "merge"))
    topic.send([unreadable(0)])
    ingest(lakeweir, topic, levels(range(5)))
    lakeweir.configure(stock=pipeline(topic, table, "merge", transform=scaling(10), **BY_REVISION))
    folders = Path(table.location), Path(f"{table.location}_lakeweir")
    before = [files_under(folder) for folder in folders]

    said = lakeweir.call("refresh", *flags, status=status).stderr

    assert "6 offsets" in said
    assert "5 rows" in said
    assert [files_under(folder) for folder in folders] == before


def test_where_refuses_to_double_a_key(lakeweir, topic, table):
    def configure(bin_of_row):
        transform = f"SELECT *, {bin_of_row} AS bin FROM source"
        lakeweir.configure(stock=pipeline(topic, table, "merge", transform=transform, partition_by=["bin"]))

    configure("sku % 3")
    ingest(lakeweir, topic, levels(range(6)))
    version = table.version()
    configure("CASE WHEN sku = 4 THEN 0 ELSE sku % 3 END")

    doubling = lakeweir.call("refresh", "--where", "bin = 0", "--yes", status=1).stderr
    losing = lakeweir.call("refresh", "--where", "bin = 1", "--yes", status=1).stderr

    assert '{"sku":4}' in doubling
    assert '{"sku":4}' in losing
    assert not table.data_changed_since(version)

    lakeweir.paste(advised(doubling, "--where") + " --yes")
    assert agreed_rows(table, "sku", "bin") == [(0, 0), (1, 1), (2, 2), (3, 0), (4, 0), (5, 2)]


@pytest.mark.parametrize("settings", [{}, BY_REVISION], ids=["unpartitioned", "partitioned"])
def test_where_takes_only_partition_columns(lakeweir, topic, table, settings):
    lakeweir.configure(stock=pipeline(topic, table, "merge", **settings))
    ingest(lakeweir, topic, levels(range(3)))

    assert "partition" in lakeweir.call("refresh", "--where", "sku = 1", "--yes", status=2).stderr


def test_where_says_when_it_meets_no_partition(lakeweir, topic, table):
    lakeweir.configure(stock=pipeline(topic, table, "merge", **BY_REVISION))
    ingest(lakeweir, topic, levels(range(3)))
    version = table.version()

    assert "no partition" in lakeweir.call("refresh", "--where", "revision = 7", "--yes").stderr
    assert not table.data_changed_since(version)


def test_new_dead_letters_are_reported_and_may_not_take_every_row(lakeweir, topic, table):
    def refresh(divisor, status):
        transform = f"SELECT * REPLACE (CAST(quantity / {divisor} AS INT) AS quantity) FROM source"
        lakeweir.configure(stock=pipeline(topic, table, "merge", transform=transform))
        return lakeweir.call("refresh", "--yes", status=status).stderr

    lakeweir.configure(stock=pipeline(topic, table, "merge"))
    ingest(lakeweir, topic, levels(range(3)))

    refusal = refresh("(sku - sku)", status=1)
    assert "3 more dead letters" in refusal
    assert "Divide by zero" in refusal
    assert stored(table) == levels(range(3))

    assert "1 more dead letter." in refresh("sku", status=0)
    assert stored(table) == [Level(1, 1, 8), Level(2, 1, 7)]


def test_a_worker_says_that_a_new_transform_leaves_the_old_rows(lakeweir, topic, table):
    lakeweir.configure(stock=pipeline(topic, table, "merge"))
    topic.send(messages(levels([1])))
    assert "lakeweir refresh" not in lakeweir.run_until_end()
    lakeweir.configure(stock=pipeline(topic, table, "merge", transform=scaling(10)))

    lakeweir.paste(advised(lakeweir.run_until_end(), "refresh") + " --yes")

    assert stored(table) == scaled(levels([1]), 10)
