"""Where going on would lose or repeat data the pipeline stops, and the command that it names lets it go on."""

import re
import shlex
import shutil

import pytest
from deltalake import DeltaTable, write_deltalake

from harness.table import Table
from harness.waiting import wait_until
from stock import as_arrow, levels, messages, pipeline, stored, tombstones, unreadable

EAGER_COMPACTION = {
    "cleanup.policy": "compact",
    "delete.retention.ms": "100",
    "segment.ms": "100",
    "min.cleanable.dirty.ratio": "0",
}
FILLER = 99


def follow_advice(lakeweir, table, *flags):
    """Expects a stop that names an `offsets` command with one of `flags`, and runs the first such command.

    Neither the stop nor the command's dry run may change a row, or lift the stop.
    """
    version = table.version() if table.exists() else None
    log = lakeweir.run_until_end(status=1)
    commands = [shlex.split(text) for text in re.findall(r"`lakeweir (offsets[^`]*)`", log)]
    fitting = [command for command in commands if set(flags) & set(command)]
    assert fitting, f"the stop names no command with {' or '.join(flags)}:\n{log}"

    lakeweir.call(*fitting[0], "--dry-run")
    lakeweir.run_until_end(status=1)
    assert version is None or not table.data_changed_since(version)

    lakeweir.call(*fitting[0], "--yes")
    return fitting[0]


def ingest(lakeweir, topic, records, **options):
    topic.send(messages(records), **options)
    lakeweir.run_until_end()


def compact_until(topic, condition):
    """Kafka compacts only closed segments, and it takes a new record to close one."""

    def holds():
        topic.send(messages(levels([FILLER])))
        return condition(topic.held_offsets())

    wait_until(holds, f"{topic.name} to be compacted")


def test_offsets_that_kafka_has_deleted(lakeweir, topic, table):
    lakeweir.configure(stock=pipeline(topic, table, "append"))
    ingest(lakeweir, topic, levels(range(5)))
    topic.send(messages(levels(range(5, 12))))
    topic.delete_records_before(8)

    advice = follow_advice(lakeweir, table, "--set")
    lakeweir.run_until_end()

    assert f"{topic.name}:0=8" in advice
    assert stored(table) == levels(range(5)) + levels(range(8, 12))


def test_deleting_only_what_was_read_is_no_stop(lakeweir, topic, table):
    lakeweir.configure(stock=pipeline(topic, table, "append"))
    ingest(lakeweir, topic, levels(range(5)))
    topic.delete_records_before(5)

    ingest(lakeweir, topic, levels([5]))

    assert stored(table) == levels(range(6))


@pytest.mark.parametrize("records", [2, 9], ids=["shorter", "longer"])
def test_a_topic_that_was_created_anew(lakeweir, kafka, topic, table, records):
    lakeweir.configure(stock=pipeline(topic, table, "append"))
    ingest(lakeweir, topic, levels(range(5)))
    kafka.delete_topic(topic.name)
    kafka.create_topic(topic.name).send(messages(levels(range(100, 100 + records))))

    follow_advice(lakeweir, table, "--set")
    lakeweir.run_until_end()

    assert stored(table) == levels(range(5)) + levels(range(100, 100 + records))


def test_a_topic_that_was_truncated(lakeweir, servers, topic, table):
    lakeweir.configure(stock=pipeline(topic, table, "append"))
    topic.send(messages(levels(range(4))))
    folder = servers.kafka_data / f"{topic.name}-0"
    (segment,) = folder.glob("*.log")
    size_of_four = segment.stat().st_size
    ingest(lakeweir, topic, levels(range(4, 10)))

    # The broker loses the segment's tail, and rebuilds from the rest what it finds missing.
    servers.stop("kafka")
    segment.write_bytes(segment.read_bytes()[:size_of_four])
    for derived in (*folder.glob("*index"), *folder.glob("*.snapshot")):
        derived.unlink()
    servers.start("kafka")
    topic.wait_for_leaders()
    assert topic.end_offsets() == [4]

    follow_advice(lakeweir, table, "--set")
    ingest(lakeweir, topic, levels([100, 101]))

    assert stored(table) == levels(range(10)) + levels([100, 101])


def test_tombstones_that_may_have_expired_unread(lakeweir, kafka, table):
    topic = kafka.create_topic(config=EAGER_COMPACTION)
    lakeweir.configure(stock=pipeline(topic, table, "merge"))
    ingest(lakeweir, topic, levels(range(5)))
    topic.send(tombstones([0]))
    compact_until(topic, lambda held: 5 not in held)

    follow_advice(lakeweir, table, "--keep")
    lakeweir.run_until_end()

    assert stored(table) == levels([0, 1, 2, 3, 4, FILLER])


def test_a_table_that_was_restored(lakeweir, topic, table):
    lakeweir.configure(stock=pipeline(topic, table, "append"))
    ingest(lakeweir, topic, levels(range(5)))
    earlier = table.version()
    ingest(lakeweir, topic, levels(range(5, 10)))
    table.delta().restore(earlier)
    assert stored(table) == levels(range(5))

    advice = follow_advice(lakeweir, table, "--from-version")
    lakeweir.run_until_end()

    assert advice[advice.index("--from-version") + 1] == str(earlier)
    assert stored(table) == levels(range(10))


def test_a_table_that_was_replaced(lakeweir, topic, table):
    lakeweir.configure(stock=pipeline(topic, table, "append", start="earliest"))
    topic.send([unreadable(0)])
    ingest(lakeweir, topic, levels(range(5)))
    schema = table.delta().schema()
    shutil.rmtree(table.location)
    DeltaTable.create(table.location, schema)

    advice = follow_advice(lakeweir, table, "--keep", "--to")
    ingest(lakeweir, topic, levels([5, 6]))

    assert stored(table) == levels(range(5 if "latest" in advice else 0, 7))


@pytest.mark.parametrize(
    ("change", "rows_of_article_0"),
    [
        ({"unique_key": ["sku", "revision"]}, [(0, 1, 1), (0, 2, 2)]),
        ({"order_by": ["quantity"]}, [(0, 2, 2)]),
        ({"strategy": "append"}, [(0, 1, 1), (0, 2, 2)]),
    ],
    ids=["unique_key", "order_by", "strategy"],
)
def test_a_changed_setting_that_decides_results(lakeweir, topic, table, change, rows_of_article_0):
    lakeweir.configure(stock=pipeline(topic, table, "merge"))
    ingest(lakeweir, topic, levels(range(3)))
    lakeweir.configure(stock=pipeline(topic, table, **{"strategy": "merge", **change}))
    topic.send(messages(levels([0], revision=2)))

    follow_advice(lakeweir, table, "--keep")
    lakeweir.run_until_end()

    assert stored(table) == rows_of_article_0 + levels([1, 2])


def test_a_table_with_rows_but_no_offsets(lakeweir, topic, table):
    write_deltalake(table.location, as_arrow(levels([100])))
    lakeweir.configure(stock=pipeline(topic, table, "append"))
    topic.send(messages(levels(range(3))))

    advice = follow_advice(lakeweir, table, "--to")
    ingest(lakeweir, topic, levels([3]))

    assert stored(table) == levels(range(3 if "latest" in advice else 0, 4)) + levels([100])


def test_a_stop_ends_run_only_when_no_pipeline_is_left(lakeweir, topic, table, tmp_path):
    foreign = Table.local(tmp_path / "foreign")
    write_deltalake(foreign.location, as_arrow(levels([100])))
    lakeweir.configure(stopped=pipeline(topic, foreign, "append"))
    lakeweir.call("run", status=1)

    lakeweir.configure(stopped=pipeline(topic, foreign, "append"), healthy=pipeline(topic, table, "append"))
    worker = lakeweir.start()
    worker.wait_for_log("`lakeweir offsets")
    topic.send(messages(levels(range(3))))
    worker.wait_for_end(topic, table)

    assert stored(table) == levels(range(3))
    assert stored(foreign) == levels([100])
