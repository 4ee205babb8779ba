"""Every type of column, from a real server into Python, Arrow and pandas."""

from datetime import date, datetime, time, timezone
from decimal import Decimal
from math import inf, nan
from uuid import UUID

import pandas
import pyarrow
import pytest
from servers import Server

from weirgate import Client, Error, Result
from weirgate._column_types import parse_type
from weirgate._proto import tables_pb2

UTC = timezone.utc
ID = "123e4567-e89b-12d3-a456-426614174000"
COLUMNS = """ok BOOLEAN, small INTEGER, big BIGINT, ratio DOUBLE, total DECIMAL(38,10), name TEXT, day DATE,
    moment TIMESTAMP, fine TIMESTAMP(9), ship STRUCT("a ""b"", (c)" DECIMAL(4,1)[], since DATE), extra JSON"""
ROW = """{"ok": true, "small": -7, "big": 9223372036854775807, "ratio": 2,
    "total": 1234567890123456789012345678.0123456789, "name": "a\\nb\u2028", "day": "1969-12-31",
    "moment": "2026-01-31T10:00:00.5+01:00", "fine": "2026-01-31T09:00:00.123456789Z",
    "ship": {"a \\"b\\", (c)": [0.1, null], "since": "2026-01-01"},
    "extra": {"n":[0.10,"0.10",18446744073709551617]}}"""


@pytest.fixture(autouse=True)
def table(server: Server) -> None:
    server.produce_rows([("full", ROW), ("nulls", "{}")])
    server.call("Tables/CreateTable", table="t", stream="s", upsert=True, columns=COLUMNS)


def test_rows_have_pythons_types(client: Client) -> None:
    full, nulls = client.sql("SELECT * FROM t ORDER BY _offset")
    expected = {
        "ok": True,
        "small": -7,
        "big": 2**63 - 1,
        "ratio": 2.0,
        "total": Decimal("1234567890123456789012345678.0123456789"),
        "name": "a\nb\u2028",
        "day": date(1969, 12, 31),
        "moment": datetime(2026, 1, 31, 9, 0, 0, 500_000, UTC),
        "fine": datetime(2026, 1, 31, 9, 0, 0, 123_456, UTC),
        "ship": {'a "b", (c)': [Decimal("0.1"), None], "since": date(2026, 1, 1)},
        "extra": {"n": [0.1, "0.10", 2**64 + 1]},
    }
    assert repr(full) == repr(expected)
    assert nulls == dict.fromkeys(expected)
    assert client.lookup("t", ["full", "absent", b"nulls"]).rows == [full, None, nulls]


def test_arrow_has_the_columns_types_even_with_no_rows(client: Client) -> None:
    ship = pyarrow.struct({'a "b", (c)': pyarrow.list_(pyarrow.decimal128(4, 1)), "since": pyarrow.date32()})
    types = ["bool", "int32", "int64", "double", "decimal128(38, 10)", "string", "date32[day]"]
    types += ["timestamp[ms, tz=UTC]", "timestamp[ns, tz=UTC]", str(ship), "string"]
    for query in ("SELECT * FROM t", "SELECT * FROM t WHERE false"):
        assert list(map(str, client.sql(query).to_arrow().schema.types)) == types


def test_pandas_keeps_every_digit_beside_nulls(client: Client) -> None:
    result = client.lookup("t", ["full", "nulls", "absent"])
    frame, full = result.to_pandas(), result.rows[0]
    assert full and len(result) == len(frame) == 3
    for name in full.keys() - {"fine", "extra"}:
        assert frame[name][0] == full[name]
    assert frame["fine"][0] == pandas.Timestamp("2026-01-31T09:00:00.123456789Z")
    assert frame["extra"][0] == '{"n":[0.10,"0.10",18446744073709551617]}'
    assert frame[1:].isna().all(axis=None)


@pytest.mark.parametrize(
    ("expression", "value", "arrow_type"),
    [
        ("18446744073709551615", Decimal(2**64 - 1), "decimal128(20, 0)"),
        ("arrow_cast('18446744073709551615', 'UInt64')", 2**64 - 1, "uint64"),
        ("CAST('1' AS DECIMAL(50,0))", Decimal(1), "decimal256(50, 0)"),
        ("NULL", None, "null"),
        ("1.50", Decimal("1.50"), "decimal128(3, 2)"),
        ("1e300", 1e300, "double"),
        ("TIME '01:02:03.5'", time(1, 2, 3, 500_000), "time64[ns]"),
        ("X'00ff'", b"\0\xff", "binary"),
        (
            "TIMESTAMP '1969-12-31 23:59:59.5'",
            datetime(1969, 12, 31, 23, 59, 59, 500_000, UTC),
            "timestamp[us, tz=UTC]",
        ),
        (
            "TIMESTAMP '1969-12-31 20:30:01' AT TIME ZONE '-03:30'",
            datetime(1970, 1, 1, 0, 0, 1, 0, UTC),
            "timestamp[us, tz=UTC]",
        ),
        ("[[1], []]", [[1], []], "list<item: list<item: int64>>"),
    ],
)
def test_types_that_only_queries_give(client: Client, expression: str, value: object, arrow_type: str) -> None:
    result = client.sql(f"SELECT {expression} AS x")
    assert result.rows == result.to_arrow().to_pylist() == [{"x": value}]
    assert str(result.to_arrow().schema.types[0]) == arrow_type


def test_doubles_that_are_not_finite_are_floats_and_text_stays_text(client: Client, server: Server) -> None:
    value = """{"x": "Infinity", "word": "NaN", "list": [1.5, "-Infinity", null],
        "nest": {"a": "NaN", "b c": ["Infinity"], "word": "Infinity"}}"""
    server.produce_rows([("k", value)], stream="odd")
    columns = 'x DOUBLE, word TEXT, list DOUBLE[], nest STRUCT(a DOUBLE, "b c" DOUBLE[], word TEXT)'
    server.call("Tables/CreateTable", table="odd", stream="odd", upsert=True, columns=columns)
    row = {"x": inf, "word": "NaN", "list": [1.5, -inf, None], "nest": {"a": nan, "b c": [inf], "word": "Infinity"}}
    for result in (client.sql("SELECT * FROM odd"), client.lookup("odd", ["k"])):
        # NaN does not equal itself.
        assert repr(result.rows) == repr(result.to_arrow().to_pylist()) == repr([row])
        assert result.to_pandas()["x"][0] == inf


def answer_of(kind: str, cell: str) -> Result[object]:
    """Gives an answer whose column "x" has this type, with the cell in one row and null in another."""
    return Result([tables_pb2.Column(name="x", type=kind)], tables_pb2.Freshness(), [f'{{"x":{cell}}}\n{{"x":null}}\n'])


@pytest.mark.parametrize(
    ("kind", "cell", "value"),
    [
        ("DOUBLE", '"NaN"', nan),
        ("DOUBLE", '"Infinity"', inf),
        ("DOUBLE", "1.5", 1.5),
        ("TEXT", '"NaN"', "NaN"),
        ("BIGINT", "18446744073709551615", 2**64 - 1),
        ("DECIMAL(3,2)", "1.50", Decimal("1.50")),
        ("DATE", '"2026-01-31"', date(2026, 1, 31)),
        ("TIME", '"09:00:00.5"', time(9, 0, 0, 500_000)),
        ("TIMESTAMP(6)", '"2026-01-31T09:00:00Z"', datetime(2026, 1, 31, 9, tzinfo=UTC)),
        ("TIME(3)", '"12:34:56.789"', time(12, 34, 56, 789_000)),
        ("TIME", '"24:00:00"', "24:00:00"),
        ("BYTES", '"6869"', b"hi"),
        ("UUID", f'"{ID}"', UUID(ID)),
        ("UUID", '"from a union"', "from a union"),
        ("NULL", "null", None),
        ("DOUBLE[]", '["-Infinity",null]', [-inf, None]),
        ("STRUCT(a DOUBLE, word TEXT)", '{"a":"NaN","word":"NaN"}', {"a": nan, "word": "NaN"}),
    ],
)
def test_a_value_in_a_map_is_converted_by_its_type(kind: str, cell: str, value: object) -> None:
    result = answer_of(f"MAP(TEXT, {kind})", f'{{"NaN":{cell},"none":null}}')
    assert repr(result.rows) == repr([{"x": {"NaN": value, "none": None}}, {"x": None}])
    maps, items = result.to_arrow()["x"].chunk(0), answer_of(f"{kind}[]", f"[{cell},null]").to_arrow()["x"].chunk(0)
    assert maps.type == pyarrow.map_(pyarrow.string(), items.type.value_type)
    assert maps.keys.to_pylist() == ["NaN", "none"]
    assert repr(maps.items.to_pylist()) == repr(items.values.to_pylist())


def test_maps_are_converted_at_any_depth() -> None:
    kind = "STRUCT(maps MAP(TEXT, MAP(TEXT, DOUBLE[]))[], word TEXT)"
    result = answer_of(kind, '{"maps":[{"a":{"b":["Infinity"]},"c":{}},null],"word":"NaN"}')
    assert result.rows == [{"x": {"maps": [{"a": {"b": [inf]}, "c": {}}, None], "word": "NaN"}}, {"x": None}]
    in_arrow = {"maps": [[("a", [("b", [inf])]), ("c", [])], None], "word": "NaN"}
    assert result.to_arrow()["x"].to_pylist() == [in_arrow, None]
    assert result.to_pandas()["x"][0] == in_arrow


def test_a_map_whose_type_does_not_say_its_values_stays_json() -> None:
    result = answer_of("MAP", '{"a":"NaN"}')
    assert result.rows == [{"x": {"a": "NaN"}}, {"x": None}]
    assert result.to_arrow()["x"].to_pylist() == ['{"a":"NaN"}', None]


def test_uuids_times_and_maps_come_from_a_table_and_find_their_row(client: Client, server: Server) -> None:
    value = f'{{"id": "{ID.upper()}", "at": "12:34:56.789", "ids": {{"a": ["{ID}", null]}}}}'
    server.produce_rows([("k", value)], stream="typed")
    columns = "id UUID, at TIME(3), ids MAP(TEXT, UUID[])"
    server.call("Tables/CreateTable", table="typed", stream="typed", upsert=True, columns=columns)
    at = time(12, 34, 56, 789_000)
    result = client.sql("SELECT * FROM typed WHERE id = $1 AND at = $2", [UUID(ID), at])
    assert (
        result.rows
        == client.lookup("typed", ["k"]).rows
        == [{"id": UUID(ID), "at": at, "ids": {"a": [UUID(ID), None]}}]
    )
    assert result.to_arrow().to_pylist() == [{"id": ID, "at": at, "ids": [("a", [ID, None])]}]


def test_bytes_find_their_row_as_a_parameter(client: Client, server: Server) -> None:
    server.produce_rows([("binary", '{"data": "AP8="}'), ("empty", '{"data": ""}')], stream="blobs")
    server.call("Tables/CreateTable", table="blobs", stream="blobs", upsert=True, columns="data BYTES")
    for data in (b"\0\xff", b""):
        assert client.sql("SELECT data FROM blobs WHERE data = $1", [data]).rows == [{"data": data}]


def test_a_date_with_a_format_is_a_date(client: Client, server: Server) -> None:
    server.produce_rows([("k", '{"day": "31/01/2026"}')], stream="days")
    server.call("Tables/CreateTable", table="days", stream="days", upsert=True, columns="day DATE FORMAT '%d/%m/%Y'")
    assert client.sql("SELECT * FROM days").rows == client.lookup("days", ["k"]).rows == [{"day": date(2026, 1, 31)}]


def test_a_format_is_no_part_of_a_type() -> None:
    assert parse_type("DATE FORMAT '%d/%m/%Y'") == parse_type("DATE")
    nested = parse_type("""STRUCT(days DATE[] FORMAT '%d) ''%y, "x', FORMAT DOUBLE)[]""")
    assert nested.item and nested.item.fields == {"days": parse_type("DATE[]"), "FORMAT": parse_type("DOUBLE")}


def test_what_python_has_no_type_for(client: Client) -> None:
    result = client.sql("SELECT CAST(3000000 AS DATE) AS far, MAP {'a': 1.5} AS map, INTERVAL '2 days' AS span")
    assert result.rows == [{"far": "+10183-09-21", "map": {"a": 1.5}, "span": "2 days"}]
    far, map_, span = (column[0] for column in result.to_arrow().columns)
    assert (far.value, map_.as_py(), span.as_py()) == (3_000_000, [("a", Decimal("1.5"))], "2 days")


def test_every_value_finds_its_row_as_a_parameter(client: Client) -> None:
    [row] = client.sql("SELECT ok, small, big, ratio, total, name, day, moment FROM t WHERE ok")
    for name, value in row.items():
        assert client.sql(f"SELECT _key FROM t WHERE {name} = $1", [value]).rows == [{"_key": "full"}], name
    with pytest.raises(Error, match="finite"):
        client.sql("SELECT $1", [float("inf")])
