"""PostgreSQL's types and their texts, with no server."""

import json
import random
import struct
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.masks import Mask
from lakeflow_cdc.model.rules.table_rule import TableRule
from lakeflow_cdc.model.schema.table import Column, TableSchema, arrow_type
from lakeflow_cdc.model.schema.text_columns import with_every_text
from lakeflow_cdc.sources.postgres.schema.definition import PgColumn, PgTable, PgType
from lakeflow_cdc.sources.postgres.schema.to_lake import declared_of, schema_of
from lakeflow_cdc.sources.postgres.schema.types import lake_type
from lakeflow_cdc.sources.postgres.values.convert import origin_value, require_known_labels, to_lake


def numeric(precision, scale):
    return PgType("numeric", (precision << 16 | scale & 0x7FF) + 4)


def typed(kind):
    return PgType(kind) if isinstance(kind, str) else kind


def array(element, dimensions=1):
    return PgType("array", element=typed(element), dimensions=dimensions)


def column(kind, name="c", number=1, **more):
    return PgColumn(number, name, typed(kind), 0, -1, typed(kind).kind, 0, **{"is_required": True} | more)


def table(*columns, **more):
    numbered = tuple(replace(column, number=number) for number, column in enumerate(columns, 1))
    return PgTable(1, TableName("s", "t"), numbered, len(columns), 1, **more)


MOOD = PgType("enum", labels=("a", "b c"))
# A type, a text, and what it lands as.
WHOLE = [
    ("bool", "f", False),
    ("int2", "-32768", -32768),
    ("int8", "-9223372036854775808", -(2**63)),
    ("oid", "4294967295", 2**32 - 1),
    ("float4", "7.038531e-26", struct.unpack(">f", bytes.fromhex("15ae43fd"))[0]),  # Through a double it ends in fe.
    ("float4", "1e-45", 2.0**-149),
    ("float4", "-0", -0.0),
    ("float8", "NaN", float("nan")),
    ("float8", "-Infinity", float("-inf")),
    ("float8", "5e-324", 5e-324),
    (numeric(38, 38), f"-0.{'9' * 38}", Decimal(f"-0.{'9' * 38}")),
    (numeric(39, 0), "NaN", "NaN"),
    ("money", "-$92,233,720,368,547,758.08", Decimal("-92233720368547758.08")),
    ("date", "-infinity", date.min),
    ("date", "infinity", date.max),
    ("timestamp", "infinity", datetime.max),
    ("timestamp", "0001-01-01 00:00:00.1", datetime(1, 1, 1, 0, 0, 0, 100_000)),
    ("timestamptz", "-infinity", datetime.min.replace(tzinfo=UTC)),
    ("timestamptz", "1969-12-31 23:59:59.999999+00", datetime(1969, 12, 31, 23, 59, 59, 999_999, UTC)),
    ("bytea", "\\x", b""),
    ("bytea", "\\x00ff", b"\0\xff"),
    ("geometry", "01AB", b"\1\xab"),
    ("vector", "[1.5,-0]", [1.5, -0.0]),
    ("text", "", ""),
    (array("int4"), "{}", []),
    (array("bool"), "{NULL,t}", [None, True]),
    (
        array("text"),
        r'{NULL,"NULL",NULLS,"","a,{b}","\\","\\\"\\",é}',
        [None, "NULL", "NULLS", "", "a,{b}", "\\", '\\"\\', "é"],
    ),
    (array("bytea"), r'{"\\x5c",NULL}', [b"\\", None]),
    (array(PgType("box", delimiter=";")), "{(1,1),(0,0);NULL}", ["(1,1),(0,0)", None]),
    (array("int4", 2), "{{1},{2}}", "{{1},{2}}"),
    (array("vector"), '{"[1,2]"}', '{"[1,2]"}'),
]
# The same for values whose text is kept, with how they are counted.
UNFIT = [
    (numeric(5, 2), "NaN", None, {"c": 1}),
    ("date", "0001-12-31 BC", None, {"c": 1}),
    ("date", "5874897-12-31", None, {"c": 1}),
    ("timestamp", "10000-01-01 00:00:00", None, {"c": 1}),
    ("timestamptz", "0044-03-15 12:00:00+00 BC", None, {"c": 1}),
    (array("date"), '{"0001-01-01 BC",infinity,10000-01-01}', [None, date.max, None], {"c": 2}),
    (array("int4"), "{{1,2},{NULL,4}}", [1, 2, None, 4], {"_cdc_flattened_c": 1}),
    (array("text"), "[-1:0]={a=b,[1:1]=}", ["a=b", "[1:1]="], {"_cdc_flattened_c": 1}),
]


def exact(value):
    return value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo else repr(value)


@pytest.mark.parametrize(("kind", "text", "value", "counted"), [(*case, {}) for case in WHOLE] + UNFIT)
def test_text_lands_exactly(kind, text, value, counted):
    # The texts are a slice, and the room that their NULL takes is not empty.
    whole = pa.array(["?", "??", text, "?", text], pa.binary())
    texts = pa.Array.from_buffers(pa.binary(), 5, [pa.py_buffer(b"\x15"), *whole.buffers()[1:]]).slice(1)
    for given in (texts, pa.chunked_array([texts[:1], texts[1:]]).cast(pa.string())):
        rows = to_lake([column(kind)], [given], counts := Counter())
        rows.validate(full=True)
        assert rows["c"].type == arrow_type(lake_type(typed(kind)))
        assert list(map(exact, rows["c"].to_pylist())) == list(map(exact, [None, value] * 2))
        assert rows.drop_columns("c").to_pydict() == ({"_cdc_text_c": [None, text] * 2} if counted else {})
        assert counts == {name: 2 * count for name, count in counted.items()}
    for nothing in (texts[:0], texts[:1]):
        assert to_lake([column(kind)], [nothing], Counter())["c"].to_pylist() == [None] * len(nothing)


def test_text_columns_come_last_and_hold_only_what_does_not_fit():
    texts = [["{}", "{1}", None, "{}", "{NaN}", "{2}"], ["1"] * 6]
    rows = to_lake([column(array(numeric(1, 0)), "a"), column("int4", "b")], list(map(pa.array, texts)), Counter())
    assert rows.column_names == ["a", "b", "_cdc_text_a"]
    assert rows["_cdc_text_a"].to_pylist() == [None, None, None, None, "{NaN}", None]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        *((kind, "secret") for kind in ("bool", "int4", "float8", "money", "date", "bytea", "vector", array("text"))),
        ("int4", "2147483648"),
        (numeric(3, 1), "1.25"),
        (numeric(3, 1), "123.0"),
        ("bytea", "\\x123"),
        (array("text"), '{"a}'),
    ],
)
def test_text_of_another_type_stops_the_table_and_is_not_quoted(kind, text):
    with pytest.raises(TableError, match="Column c has a value that is not printed as") as raised:
        to_lake([column(kind)], [pa.array([text])], Counter())
    assert text not in str(raised.value)
    assert raised.value.__suppress_context__


@pytest.mark.parametrize("kind", ["text", array("text")])
@pytest.mark.parametrize("rows", [1, 1000])
def test_bytes_that_are_not_utf8_stop_the_table(kind, rows):
    with pytest.raises(TableError, match="Column c holds bytes that are not valid UTF-8"):
        to_lake([column(kind)], [pa.array([b"{\xc3}"] * rows)], Counter())


def test_damaged_text_gives_valid_rows_or_a_table_error():
    dice = random.Random(0)
    for kind, text, *_ in (WHOLE + UNFIT) * 20:
        damaged, at = bytearray(text.encode()), dice.randrange(len(text) + 1)
        damaged[at : at + dice.randrange(3)] = dice.choices(b'{}",\\[]=-0\xff', k=dice.randrange(3))
        with suppress(TableError):
            to_lake([column(kind)], [pa.array([bytes(damaged), text.encode()])], Counter()).validate(full=True)


@pytest.mark.parametrize(
    ("kind", "known", "unknown"),
    [(MOOD, "b c", "x"), (array(MOOD), '{a,NULL,"b c"}', "{a,x}"), (array(MOOD, 2), "{{a}}", "{{x}}")],
)
def test_only_the_stream_needs_labels_to_be_known(kind, known, unknown):
    require_known_labels([column(kind), column("text")], [pa.array([known, None]), pa.array(["x", "x"])])
    assert to_lake([column(kind)], [pa.array([unknown])], Counter()).num_rows == 1
    with pytest.raises(TableError, match="enum label"):
        require_known_labels([column(kind)], [pa.array([known, unknown])])


def test_default_is_given_as_an_origin_unless_it_needs_a_text_column():
    assert origin_value(column("timestamptz"), "infinity") == "9999-12-31T23:59:59.999999"
    assert json.loads(origin_value(column(array("bytea")), r'{"\\x00ff",NULL}')) == ["00ff", None]
    for kind, text, *_ in UNFIT:
        with pytest.raises(TableError, match="cannot hold the default"):
            origin_value(column(kind), text)


@pytest.mark.parametrize(
    ("kind", "landed", "declared"),
    [
        (numeric(38, 0), "decimal(38,0)", "numeric(38,0)"),
        (numeric(5, -2), "string", "numeric(5,-2)"),
        (numeric(2, 5), "string", "numeric(2,5)"),
        ("numeric", "string", "numeric"),
        (PgType("varchar", 14), "string", "varchar(10)"),
        (array(PgType("timestamp", 3)), "array<timestamp_ntz>", "timestamp(3)[]"),
        (array(array("int4")), "string", "text"),
        (MOOD, "string", "enum('a','b c')"),
    ],
)
def test_type_lands_and_is_declared(kind, landed, declared):
    described = table(column(kind, is_required=False))
    assert schema_of(described, TableRule()).columns == (Column("c", landed),)
    assert str(declared_of(described, TableRule()).types["c"]) == declared


@pytest.mark.parametrize(
    ("kind", "ordered", "nullable", "is_enforced"),
    [
        ("int8", True, False, True),
        ("uuid", True, False, True),
        ("timestamptz", True, True, True),
        (numeric(5, 2), True, True, True),
        ("numeric", False, False, True),
        ("text", False, False, True),
        ("float8", False, False, True),
        (MOOD, False, False, True),
        (array("int4"), False, False, False),
    ],
)
def test_what_a_key_promises(kind, ordered, nullable, is_enforced):
    schema = schema_of(table(column(kind), key=(1,)), TableRule())
    assert (schema.key[0].ordered, schema.key[0].nullable, schema.key_is_enforced) == (ordered, nullable, is_enforced)


KEYED = table(
    column("int4", "a"), column("int4", "b"), column("int4", "c", is_required=False), column("json", "j"), key=(2, 1)
)
FULL = replace(KEYED, identity="f", unlogged_columns=(("g", False),))


@pytest.mark.parametrize(
    ("described", "wanted", "key", "is_enforced"),
    [
        (KEYED, None, "ba", True),
        (KEYED, ("A", "b"), "ba", True),
        (FULL, None, "ba", True),
        (FULL, (), "", True),
        (FULL, ("c",), "c", False),
        (FULL, ("a", "b", "c"), "abc", True),
        (replace(FULL, key=()), ("a",), "a", False),
    ],
)
def test_key_is_chosen(described, wanted, key, is_enforced):
    schema = schema_of(described, TableRule(key=wanted))
    assert (schema.key_names, schema.key_is_enforced) == (list(key), is_enforced)
    assert [part.nullable for part in schema.key] == [name == "c" for name in key]


@pytest.mark.parametrize(
    ("described", "wanted", "error"),
    [
        (KEYED, ("a",), 'ALTER TABLE "s"."t" REPLICA IDENTITY FULL;'),
        (KEYED, (), "REPLICA IDENTITY FULL"),
        (replace(FULL, is_partitioned=True), ("a",), "needs its primary key"),
        (FULL, ("x",), "no such column"),
        (FULL, ("g",), "lacks that generated column"),
        (FULL, ("j",), "cannot sort json"),
        (table(column("int4", "_CDC_x")), None, "starts with _cdc"),
        (table(column("int4", "a"), column("int4", "A")), None, "a and A differ only by case"),
    ],
)
def test_table_is_refused_but_still_declared(described, wanted, error):
    with pytest.raises(TableError, match=error):
        schema_of(described, TableRule(key=wanted))
    assert declared_of(described, TableRule(key=wanted)).key == ()


def test_generated_column_names_its_inputs():
    described = table(column("int4", "a"), column("int4", "g", inputs=(-6, 1)), column("int4", "constant", inputs=()))
    assert schema_of(described, TableRule()).generated == (("g", ("a",)), ("constant", ()))


def test_more_types_may_need_a_text_column_than_in_mysql():
    kinds = {"d": "date", "z": "timestamptz", "n": numeric(3, 1), "a": array("int4"), "i": "int4"}
    schema = schema_of(table(*(column(kind, name) for name, kind in kinds.items())), TableRule())
    assert with_every_text(schema, Mask()).texts == ("d", "z", "n", "a")
    assert with_every_text(TableSchema(schema.columns, ()), Mask()).texts == ("d",)
