"""Where reading starts, where its offsets are kept, and the command that shows and sets them."""

import json

import pytest

from stock import levels, messages, pipeline, stored

NEW_YEAR_2022 = "2022-01-01T00:00:00Z"
NEW_YEAR_2022_MS = 1_640_995_200_000


def send_around_new_year(topic):
    """Articles 0 to 2 come just before midnight, and 3 to 5 on the stroke."""
    topic.send(messages(levels(range(3))), timestamp_ms=NEW_YEAR_2022_MS - 1)
    topic.send(messages(levels(range(3, 6))), timestamp_ms=NEW_YEAR_2022_MS)


def test_the_group_is_told_the_tables_offsets(lakeweir, kafka, table):
    topic = kafka.create_topic(partitions=2)
    lakeweir.configure(stock=pipeline(topic, table, "append"))
    topic.send(messages(levels(range(7))), partition=0)
    topic.send(messages(levels(range(7, 10))), partition=1)

    worker = lakeweir.start()
    expected = {(topic.name, 0): 7, (topic.name, 1): 3}
    worker.wait_until(lambda: kafka.group_offsets(f"{lakeweir.group}.stock") == expected, "the group's offsets")

    assert table.offsets(topic) == [7, 3]


def test_a_new_name_and_group_read_nothing_twice(lakeweir, topic, table):
    lakeweir.configure(before=pipeline(topic, table, "append"))
    topic.send(messages(levels(range(5))))
    lakeweir.run_until_end()
    version = table.version()

    lakeweir.group += "-renamed"
    lakeweir.configure(after=pipeline(topic, table, "append"))
    lakeweir.run_until_end()

    assert stored(table) == levels(range(5))
    assert table.version() == version


@pytest.mark.parametrize(("start", "first"), [("earliest", 0), (NEW_YEAR_2022, 3), ("latest", 6)])
def test_start_is_resolved_once(lakeweir, topic, table, start, first):
    lakeweir.configure(stock=pipeline(topic, table, "append", start=start))
    send_around_new_year(topic)
    lakeweir.run_until_end()
    assert table.offsets(topic) == [6]

    topic.send(messages(levels([6, 7])))
    lakeweir.run_until_end()

    assert stored(table) == levels(range(first, 8))


def test_offsets_shows_the_tables_offsets(lakeweir, topic, table):
    lakeweir.configure(stock=pipeline(topic, table, "append"))
    topic.send(messages(levels(range(137))))
    lakeweir.run_until_end()

    text = lakeweir.call("offsets").stdout
    numbers = []
    document = json.loads(lakeweir.call("offsets", "stock", "--json").stdout, parse_int=numbers.append)

    assert "137" in text.replace(topic.name, "")
    assert topic.name in text
    assert "137" in numbers
    assert topic.name in json.dumps(document)


@pytest.mark.parametrize(
    ("flag", "value", "offset"),
    [("--to", "earliest", 0), ("--to", NEW_YEAR_2022, 3), ("--to", "latest", 8), ("--set", "{topic}:0=5", 5)],
)
def test_offsets_sets_where_reading_goes_on(lakeweir, topic, table, flag, value, offset):
    lakeweir.configure(stock=pipeline(topic, table, "append"))
    send_around_new_year(topic)
    lakeweir.run_until_end()
    topic.send(messages(levels([6, 7])))

    lakeweir.call("offsets", flag, value.format(topic=topic.name), "--yes")
    assert table.offsets(topic) == [offset]
    lakeweir.run_until_end()

    assert stored(table) == sorted(levels(range(6)) + levels(range(offset, 8)))
