"""Each type that Debezium's connector for MySQL writes by default becomes the right column, with the right value.

The schemas and the encodings are those of Debezium 3.7 on MySQL 9.6, through JsonConverter. `test_mirror.py` has
PostgreSQL's.
"""

import json
import struct
from base64 import b64encode
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow

from harness.kafka import Message
from harness.mirror import differences

WKB = struct.pack("<BIdd", 1, 1, 1.5, -2.25)


def plain(kind, **more):
    return {"type": kind, "optional": True, **more}


def logical(kind, name, **more):
    return plain(kind, name=f"io.debezium.{name}", version=1, **more)


def decimal(precision, scale):
    parameters = {"scale": str(scale), "connect.decimal.precision": str(precision)}
    return plain("bytes", name="org.apache.kafka.connect.data.Decimal", version=1, parameters=parameters)


def required(schema):
    return {**schema, "optional": False}


def fields(**schemas):
    return [{**schema, "field": name} for name, schema in schemas.items()]


def unscaled(number):
    return number.to_bytes(number.bit_length() // 8 + 1, "big", signed=True)


def same(*values):
    return [(value, value) for value in values]


def wall_clock(text):
    return datetime.fromisoformat(text)


POINT = fields(x=required(plain("double")), y=required(plain("double")), wkb=plain("bytes"), srid=plain("int32"))
GEOMETRY = fields(
    wkb=required(plain("bytes")),
    srid=plain("int32"),
    extensions=plain("map", keys=required(plain("string")), values=required(plain("string"))),
)

# Column, named after its type in MySQL: its schema, its type in the table, and values as they are sent and read.
COLUMNS = {
    "bit_1": (plain("boolean"), "bool", same(True, False)),
    "bit_12": (logical("bytes", "data.Bits", parameters={"length": "12"}), "binary", same(b"\x01\x08", b"\0\0")),
    "tinyint": (plain("int8"), "int8", same(-128, 127)),
    "smallint": (plain("int16"), "int16", same(-32768, 32767)),
    "int": (plain("int32"), "int32", same(-(2**31), 2**31 - 1)),
    "int_with_default": (plain("int32", default=7), "int32", same(1, None)),
    "bigint": (plain("int64"), "int64", same(-(2**63), 2**63 - 1)),
    "float": (plain("float"), "float32", same(0.1, -3.4028235e38)),
    "double": (plain("double"), "float64", same(1.100000023841858, -1.7976931348623157e308)),
    "decimal": (decimal(10, 0), pyarrow.decimal128(10, 0), [(unscaled(5), Decimal(5))]),
    "decimal_12_2": (
        decimal(12, 2),
        pyarrow.decimal128(12, 2),
        [(b"\x80", Decimal("-1.28")), (b"\0\x80", Decimal("1.28")), (unscaled(10**12 - 1), Decimal("9999999999.99"))],
    ),
    "decimal_65_30": (
        decimal(65, 30),
        "string",
        [(unscaled(10**65 - 1), "9" * 35 + "." + "9" * 30), (b"\xff", "-0." + "0" * 29 + "1")],
    ),
    "varchar": (plain("string"), "string", same("über 🌊", "")),
    "varbinary": (plain("bytes"), "binary", same(b"\0\xff\x10", b"")),
    "json": (logical("string", "data.Json"), "string", same('{"a": [null], "b": 1.0}', "null")),
    "enum": (logical("string", "data.Enum", parameters={"allowed": r"ebb,a\,b"}), "string", same("ebb", "a,b")),
    "set": (logical("string", "data.EnumSet", parameters={"allowed": "a,b,c"}), "string", same("a,c", "")),
    "year": (logical("int32", "time.Year"), "int32", same(1901, 2155)),
    "date": (logical("int32", "time.Date"), "date32", [(-354285, date(1000, 1, 1)), (2932896, date(9999, 12, 31))]),
    "time": (
        logical("int64", "time.MicroTime"),
        "string",
        [(-3020399000000, "-838:59:59"), (3020399000000, "838:59:59"), (0, "00:00:00")],
    ),
    "time_6": (
        logical("int64", "time.MicroTime"),
        "string",
        [(-500000, "-00:00:00.500000"), (-3723000004, "-01:02:03.000004"), (86399999999, "23:59:59.999999")],
    ),
    "datetime": (
        logical("int64", "time.Timestamp"),
        "timestamp[us]",
        [
            (-30610224000000, wall_clock("1000-01-01")),
            (253402300799000, wall_clock("9999-12-31 23:59:59")),
            (-1, wall_clock("1969-12-31 23:59:59.999")),
        ],
    ),
    "datetime_6": (
        logical("int64", "time.MicroTimestamp"),
        "timestamp[us]",
        [
            (253402300799999999, wall_clock("9999-12-31 23:59:59.999999")),
            # By its size alone, this would count milliseconds.
            (1700000000000, wall_clock("1970-01-20 16:13:20")),
        ],
    ),
    "timestamp": (
        logical("string", "time.ZonedTimestamp"),
        pyarrow.timestamp("us", "UTC"),
        [
            ("1970-01-01T00:00:01Z", datetime(1970, 1, 1, 0, 0, 1, 0, UTC)),
            ("2024-02-29T12:00:00.5Z", datetime(2024, 2, 29, 12, 0, 0, 500_000, UTC)),
            ("2024-02-29T12:00:00.000001Z", datetime(2024, 2, 29, 12, 0, 0, 1, UTC)),
        ],
    ),
    "point": (
        logical("struct", "data.geometry.Point", fields=POINT),
        pyarrow.struct({"x": "float64", "y": "float64", "wkb": "binary", "srid": "int32"}),
        same({"x": 1.5, "y": -2.25, "wkb": WKB, "srid": None}),
    ),
    "geometry": (
        logical("struct", "data.geometry.Geometry", fields=GEOMETRY),
        pyarrow.struct({"wkb": "binary", "srid": "int32", "extensions": pyarrow.map_("string", "string")}),
        same({"wkb": WKB, "srid": 3857, "extensions": None}),
    ),
    "vector": (
        logical("array", "data.FloatVector", items=required(plain("float"))),
        pyarrow.list_(pyarrow.float32()),
        same([1.5, -2.0]),
    ),
}
ROWS_AND_ONE_OF_NULLS = max(len(values) for _, _, values in COLUMNS.values()) + 1


def padded(values):
    return values + [(None, None)] * (ROWS_AND_ONE_OF_NULLS - len(values))


def wrapped(schema, payload):
    return json.dumps({"schema": schema, "payload": payload}, default=lambda data: b64encode(data).decode()).encode()


def insertion(row):
    key = fields(id=required(plain("int32")))
    columns = key + fields(**{name: schema for name, (schema, _, _) in COLUMNS.items()})
    image = plain("struct", name="mysql.shop.types.Value", fields=columns)
    origin = fields(connector=required(plain("string")), ts_ms=required(plain("int64")))
    source = required(plain("struct", name="io.debezium.connector.mysql.Source", fields=origin))
    envelope = fields(before=image, after=image, source=source, op=required(plain("string")))
    return Message(
        wrapped(required(plain("struct", name="mysql.shop.types.Key", fields=key)), {"id": row["id"]}),
        wrapped(
            required(plain("struct", name="mysql.shop.types.Envelope", fields=envelope)),
            {"before": None, "after": row, "source": {"connector": "mysql", "ts_ms": 1_700_000_000_000}, "op": "c"},
        ),
    )


def test_mysql_types_need_no_schema(lakeweir, topic, table):
    lakeweir.configure(types={"topics": [topic.name], "table": table.location, "envelope": "debezium"})
    ids = range(ROWS_AND_ONE_OF_NULLS)
    pairs = {name: padded(values) for name, (_, _, values) in COLUMNS.items()}
    topic.send(insertion({"id": n, **{name: values[n][0] for name, values in pairs.items()}}) for n in ids)

    lakeweir.run_until_end()

    expected = {name: pyarrow.array([read for _, read in pairs[name]], kind) for name, (_, kind, _) in COLUMNS.items()}
    assert not table.dead_letters.exists()
    assert differences(table, pyarrow.table({"id": pyarrow.array(ids, "int32"), **expected})) == []
