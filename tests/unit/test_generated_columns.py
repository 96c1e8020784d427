"""Which columns a generated one is made from, in each spelling that a stored definition can have."""

import pytest

from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.schema.definition import MySqlColumn, MySqlTable

NAMES = ("id", "price", "length", "é", "名", "a'b", "a\\b", "a`b", "#x", "1")


@pytest.mark.parametrize(
    ("expression", "inputs"),
    [
        # MySQL's catalog
        (r"concat(_utf8mb4\'#\',`price`)", ["price"]),
        (r"concat(`ID`,_utf8mb4\' -- \',`price`)", ["id", "price"]),
        (r"concat(_utf8mb4\'/*\',`price`,_utf8mb4\'*/\')", ["price"]),
        (r"concat(_utf8mb4\'it\\\'s `id` \\\\\',`price`)", ["price"]),
        (r"concat(`Ã©`,`a\'b`,`a\\b`,`a``b`,`#x`)", ["é", "a'b", "a\\b", "a`b", "#x"]),
        ("upper(`å\x90\x8d`)", ["名"]),
        (r"concat(_utf8mb4\'#\',id)", ["id"]),
        (r"json_extract(`id`,_utf8mb4\'$.price\')", ["id"]),
        ("(length(`id`) + 1)", ["id"]),
        # MariaDB's
        (r"concat('#é\\ it\'s `id`',`é`,`a'b`,`a\b`)", ["é", "a'b", "a\\b"]),
        ("--`price`", ["price"]),
        # The parser's, in any mode
        ("CONCAT ( '#' , t . Price , `t` . `1` )", ["price", "1"]),
        (r"CONCAT ( '\' , id , '\' )", ["id"]),
        (r"""CONCAT ( "a\b" , '\'' , "other" )""", ["a\\b"]),
        ("1 + 1", []),
        # Not understood
        ("`gone` + 1", NAMES),
        ("concat('#, `id`)", NAMES),
    ],
)
def test_inputs_of_a_generated_column(expression, inputs):
    generated = MySqlColumn("g", "text", generated_from=expression)
    columns = (*(MySqlColumn(name, "int") for name in NAMES), generated)
    table = MySqlTable(TableName("shop", "t"), columns, (), "InnoDB", ())
    assert [name for name in NAMES if table.feeds_generated(name)] == list(inputs)
    assert (table.inputs_of(generated), table.inputs_of(columns[0])) == (tuple(inputs), ())
