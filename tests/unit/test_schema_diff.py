"""Each clause of ALTER TABLE is a commit, so there must be few."""

from lakeflow_cdc.lake.schema_diff import SchemaDiff
from lakeflow_cdc.model.log.schema_change import Origin
from lakeflow_cdc.model.schema.table import Column, TableSchema

NAMES = [f"c{number}" for number in range(1000)]


def clauses(names):
    old, new = (TableSchema(tuple(Column(name, "int") for name in side), ()) for side in (NAMES, names))
    origins = tuple(Origin(name if name in NAMES else None) for name in names)
    return list(SchemaDiff(old, new, origins).clauses([(name, "int") for name in NAMES]))


def test_column_that_moves_past_all_others_is_one_clause():
    assert clauses([*NAMES[1:], "c0"]) == ["ALTER COLUMN `c0` AFTER `c999`"]
    assert clauses(["c999", *NAMES[:-1]]) == ["ALTER COLUMN `c999` FIRST"]


def test_new_columns_are_one_clause():
    added = "ADD COLUMNS (`a` int FIRST, `b` int AFTER `c999`, `c` int AFTER `b`)"
    assert clauses(["a", *NAMES, "b", "c"]) == [added]
