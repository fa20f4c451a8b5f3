"""Keys in each format name the row that a tombstone deletes, and fill `key_columns`."""

import json

import pytest

from feeds import Cases
from harness.kafka import Message
from harness.protos import Protos
from harness.serializers import avro_record, frame

CASES = Cases()
SCHEMA = "id BIGINT, river STRING"
KEY_PROTO = 'syntax = "proto3"; package weir; message Other { string a = 1; } message Key { int64 id = 1; }'
KEY_KINDS = (
    *("avro", "avro_bare_value", "protobuf", "framed_json", "json", "string", "int32", "int64"),
    *("auto_avro", "auto_protobuf", "auto_framed_json", "avro_file", "protobuf_file"),
)


def key_writer(feed, kind):
    """Sets the pipeline up for these keys, and returns what writes one from an id."""
    if not kind.startswith("auto_"):
        feed.configure(key_format=kind.removeprefix("framed_").split("_")[0])
    match kind.removeprefix("auto_"):
        case "avro":
            return lambda n: feed.keys.avro(avro_record("Key", id="long"))({"id": n})
        case "avro_bare_value":
            return feed.keys.avro({"type": "long"})
        case "avro_file":
            (feed.folder / "key.avsc").write_text(json.dumps(avro_record("Key", id="long")))
            feed.configure(key_schema_file=str(feed.folder / "key.avsc"))
            return lambda n: bytes([2 * n])
        case "protobuf":
            key = Protos(feed.folder, {"key.proto": KEY_PROTO})["weir.Key"]
            return lambda n: feed.keys.protobuf(key)(key(id=n))
        case "protobuf_file":
            key = Protos(feed.folder, {"key.proto": KEY_PROTO})["weir.Key"]
            feed.configure(key_schema_file=str(feed.folder / "key.proto"), key_message_type="weir.Key")
            return lambda n: key(id=n).SerializeToString()
        case "framed_json":
            return lambda n: feed.keys.json({"title": "Key", "type": "object"})({"id": n})
        case "json":
            return lambda n: json.dumps({"id": n}).encode()
        case "string":
            return lambda n: str(n).encode()
        case "int32" | "int64":
            return lambda n: n.to_bytes(int(kind.removeprefix("int")) // 8)


@CASES.add_for(*KEY_KINDS)
def keys_fill_columns_and_delete_rows(feed, kind):
    key, value = key_writer(feed, kind), feed.values.avro(avro_record("Gauge", river="string"))
    changes = [(0, "Wye"), (1, "Usk"), (2, "Exe"), (0, "Tay"), (1, None)]
    feed.send(*(Message(key(n), river and value({"river": river})) for n, river in changes))
    feed.configure(format="avro", schema=SCHEMA, unique_key="id", key_columns="id")
    yield
    assert feed.rows() == [{"id": 2, "river": "Exe"}, {"id": 0, "river": "Tay"}]
    assert feed.reasons() == {}


@CASES.add
def a_tombstone_takes_the_fields_of_its_key_by_name(feed):
    key = feed.keys.avro(avro_record("Key", river="string", unused="int", id="int"))
    gauges = [{"id": 1, "river": "Wye"}, {"id": 1, "river": "Usk"}]
    feed.send(*gauges, Message(key(gauges[0] | {"unused": 0}), None))
    feed.configure(schema=SCHEMA, unique_key=["id", "river"])
    yield
    assert feed.rows() == gauges[1:]


@CASES.add
def a_key_column_ignores_the_value_and_a_bad_key_is_a_dead_letter(feed):
    key, value = key_writer(feed, "avro"), b'{"id": 99, "river": "Wye"}'
    feed.send(Message(key(1), value), Message(frame(999_999) + b"\2", value), Message(key(1)[:-1], None))
    feed.configure(schema=SCHEMA, unique_key="id", key_columns="id")
    yield
    assert feed.rows() == [{"id": 1, "river": "Wye"}]
    assert feed.reasons().keys() == {1, 2}
    assert feed.reasons()[1] == "unknown_schema"


@CASES.add
def json_is_read_with_or_without_a_frame(feed):
    properties = {"id": {"type": "integer"}, "river": {"type": "string"}}
    framed = feed.values.json({"title": "Gauge", "type": "object", "properties": properties})
    gauges = [{"id": 1, "river": "Wye"}, {"id": 2, "river": "Usk"}]
    feed.send(framed(gauges[0]), gauges[1], framed(gauges[0])[:-1])
    yield
    assert feed.columns() == {"id": "BIGINT", "river": "STRING"}
    assert feed.rows() == gauges
    assert list(feed.reasons()) == [2]


@pytest.mark.parametrize("case", CASES)
def test_keys(shared_run, case):
    shared_run.check(case)
