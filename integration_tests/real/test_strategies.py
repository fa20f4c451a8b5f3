"""Rows that are replaced by groups, closed, marked or partly updated are read alike by the other engines."""

import json
from datetime import UTC, datetime

import pytest

from harness.kafka import Message
from harness.readers import agreed_rows

pytestmark = pytest.mark.parametrize("update_mode", ["deletion_vectors", "rewrite"])


@pytest.fixture
def outcome(lakeweir, topic, table, update_mode):
    """Ingests two batches, so that the second changes stored rows. Compaction must then change none."""

    def ingest_and_read(settings, first, second, *columns):
        place = {"topics": [topic.name], "table": table.location, "update_mode": update_mode}
        lakeweir.configure(rows=place | settings)
        names = [column.split()[0] for column in settings["schema"].split(", ")]
        for batch in (first, second):
            topic.send(Message(None, json.dumps(dict(zip(names, row, strict=False))).encode()) for row in batch)
            lakeweir.run_until_end()
        rows = agreed_rows(table, *columns or names)
        assert not table.dead_letters.exists()
        lakeweir.call("compact")
        assert agreed_rows(table, *columns or names) == rows
        return rows

    return ingest_and_read


def test_delete_insert(outcome):
    settings = {
        "schema": "cart INT, revision INT, sku STRING, quantity INT",
        "strategy": "delete+insert",
        "unique_key": "cart",
        "order_by": "revision",
        "row_key": "sku",
        "delete_when": "quantity = 0",
    }
    first = [(cart, 2, sku, 1) for cart in (1, 2, 3, 4) for sku in "ab"]
    second = [(1, 3, "c", 5), (2, 2, "b", 6), (2, 2, "c", 7), (3, 1, "c", 8), (4, 3, "a", 0)]

    assert outcome(settings, first, second) == [
        (1, 3, "c", 5),
        *[(2, 2, "a", 1), (2, 2, "b", 6), (2, 2, "c", 7)],
        *[(3, 2, "a", 1), (3, 2, "b", 1)],
    ]


def test_insert_overwrite(outcome):
    settings = {
        "schema": "n INT, region STRING, run INT",
        "strategy": "insert_overwrite",
        "partition_by": "region",
        "order_by": "run",
    }
    first = [(1, "east", 2), (2, "east", 2), (3, "west", 2), (4, None, 2)]
    second = [(5, "east", 3), (6, "west", 2), (7, "west", 1), (8, None, 3)]

    assert outcome(settings, first, second) == [(3, "west", 2), (5, "east", 3), (6, "west", 2), (8, None, 3)]


def test_snapshot(outcome):
    def day(number):
        return number and datetime(2020, 1, number, tzinfo=UTC)

    settings = {
        "schema": "sku INT, price INT, at TIMESTAMP",
        "strategy": "snapshot",
        "unique_key": "sku",
        "order_by": "at",
        "delete_when": "price IS NULL",
    }
    first = [(1, 10, "2020-01-01"), (1, 13, "2020-01-03"), (2, 20, "2020-01-01"), (3, 30, "2020-01-01")]
    second = [(1, 12, "2020-01-02"), (1, 14, "2020-01-04"), (2, None, "2020-01-05"), (3, 31, "2020-01-01")]

    versions = [(1, 10, 1, 2), (1, 12, 2, 3), (1, 13, 3, 4), (1, 14, 4, None), (2, 20, 1, 5), (3, 31, 1, None)]
    assert outcome(settings, first, second, "sku", "price", "valid_from", "valid_to") == [
        (sku, price, day(start), day(end)) for sku, price, start, end in versions
    ]


@pytest.mark.parametrize(
    "columns", [{"merge_update_columns": ["firmware"]}, {"merge_exclude_columns": ["model", "tags"]}]
)
def test_partial_updates(outcome, columns):
    settings = {
        "schema": "id INT, model STRING, tags ARRAY<STRING>, firmware INT",
        "unique_key": "id",
        "partition_by": "model",
        **columns,
    }
    first = [(1, "a", ["x"], 1), (2, "a", None, 1), (3, "a", [], 1)]
    second = [(1, "b", ["y"], 2), (2, "b", ["y"], None), (4, "b", ["z"], 2), (4, "c", None, 3)]

    assert outcome(settings, first, second) == [
        (1, "a", ["x"], 2),
        (2, "a", None, None),
        (3, "a", [], 1),
        (4, "b", ["z"], 3),
    ]


def test_marked_deletes(outcome):
    settings = {"schema": "id INT, name STRING", "unique_key": "id", "delete_when": "name IS NULL", "on_delete": "mark"}
    first = [(1, "a"), (2, "b"), (3, "c"), (3, None)]
    second = [(1, None), (3, "d"), (4, None)]

    assert outcome(settings, first, second, "id", "name", "_deleted") == [
        (1, "a", True),
        (2, "b", False),
        (3, "d", False),
    ]
