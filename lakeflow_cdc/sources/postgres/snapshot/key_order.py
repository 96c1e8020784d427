"""Asks the catalog how the server sorts a key, and whether an index has that order.

Keys always rise in their types' default order and their columns' collations, so no change of an index alters a chunk.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lakeflow_cdc.sources.postgres.client.connection import Connection, literal, quote
from lakeflow_cdc.sources.postgres.schema.definition import PgColumn, PgTable

_SIGNS = ("<", "<=", "=", ">=", ">")  # by their strategy numbers in a B-tree
_BTREE = "(SELECT oid FROM pg_am WHERE amname = 'btree')"
# A type with no operator class of its own, such as an enum or varchar, is compared by pg_catalog's operators.
_TYPES = f"""
WITH RECURSIVE bases (declared, oid) AS (
  SELECT oid, oid FROM unnest($1::oid[]) oid
  UNION SELECT declared, typbasetype FROM bases JOIN pg_type USING (oid) WHERE typbasetype <> 0
)
SELECT declared, format_type(t.oid, -1), has_schema_privilege(typnamespace, 'USAGE'), o.oid, ARRAY(
  SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
  FROM pg_amop JOIN pg_operator ON pg_operator.oid = amopopr
  WHERE amopfamily = opcfamily AND amoplefttype = t.oid AND amoprighttype = t.oid ORDER BY amopstrategy)
FROM bases JOIN pg_type t USING (oid)
LEFT JOIN pg_opclass o ON opcintype = t.oid AND opcdefault AND opcmethod = {_BTREE}
WHERE typbasetype = 0
"""
# In `indoption`, 1 stands for DESC and 2 for NULLS FIRST.
_INDEXES = f"""
SELECT indexrelid, indkey[place], indcollation[place], o.oid, opcdefault AND opcnamespace = 'pg_catalog'::regnamespace,
  indoption[place] IN (1, 2)
FROM pg_index, generate_series(0, least(indnkeyatts, $2) - 1) place, pg_opclass o
WHERE indrelid = $1 AND indisvalid AND indpred IS NULL AND o.oid = indclass[place] AND opcmethod = {_BTREE}
ORDER BY indexrelid, place
"""


@dataclass(frozen=True)
class OrderedPart:
    """One column of a key, as SQL compares it.

    Each operator is named with its schema, and gets exactly its own type. So it is found although `search_path` lacks
    that schema, and no other operator there can take its place.
    """

    column: PgColumn
    base_type: str
    operators: tuple[str, ...] = _SIGNS
    nulls_first: bool = False  # where the index has NULL when it is read in rising order

    @property
    def value(self) -> str:
        return f"{quote(self.column.name)}::{self.base_type}"

    def constant(self, text: str) -> str:
        """Return the SQL for this part of a `Key`."""
        return literal(f"\\x{text}" if self.column.type.kind == "bytea" else text) + f"::{self.base_type}"

    def operator(self, sign: str) -> str:
        return self.operators[_SIGNS.index(sign)]

    def compared(self, sign: str, text: str) -> str:
        return f"{self.value} {self.operator(sign)} {self.constant(text)}"


@dataclass(frozen=True)
class KeyOrder:
    parts: tuple[OrderedPart, ...]
    is_indexed: bool  # whether a range of keys can be read without reading the whole table


def key_order(connection: Connection, table: PgTable, key: Sequence[PgColumn]) -> KeyOrder:
    if not key:
        return KeyOrder((), False)
    types = {declared: rest for declared, *rest in connection.query(_TYPES, [column.type_id for column in key])}
    parts, classes, may_name_types = list[OrderedPart](), list[int | None](), True
    for column in key:
        base_type, may_name, own_class, operators = types[column.type_id]
        parts.append(OrderedPart(column, base_type, tuple(operators) or _SIGNS))
        classes.append(own_class)
        may_name_types &= may_name
    indexes = defaultdict[int, list[OrderedPart]](list)  # the parts that each index begins with
    places = defaultdict[int, int](int)
    for index, number, collation, used_class, is_built_in, nulls_first in connection.query(
        _INDEXES, table.oid, len(key)
    ):
        part, own_class = parts[places[index]], classes[places[index]]
        places[index] += 1
        has_order = used_class == own_class if own_class else is_built_in
        if has_order and (number, collation) == (part.column.number, part.column.collation):
            indexes[index].append(replace(part, nulls_first=nulls_first))
    fitting = next((indexed for indexed in indexes.values() if len(indexed) == len(key)), None)
    return KeyOrder(tuple(fitting or parts), bool(fitting) and may_name_types)
