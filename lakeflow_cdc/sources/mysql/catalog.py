"""What information_schema says about a table, and whether the table can be replicated."""

import re
from dataclasses import dataclass

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema import Column, KeyPart, TableSchema
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.sources.mysql import types
from lakeflow_cdc.sources.mysql.connection import Connection, quote
from lakeflow_cdc.sources.protocol import TableSize

SYSTEM_DATABASES = ("information_schema", "mysql", "performance_schema", "sys")
_ORDERED_KINDS = types.INTEGERS | types.BINARIES | {"year", "date", "datetime", "timestamp"}
_THIS_TABLE = "table_schema = %s AND table_name = %s"
_ESCAPES = {"''": "'", r"\\": "\\", r"\n": "\n", r"\r": "\r", r"\0": "\0"}


@dataclass(frozen=True)
class MySqlColumn:
    name: str
    kind: str
    definition: str
    precision: int
    scale: int
    charset: str | None
    collation: str | None

    @property
    def landed(self) -> Column:
        unsigned = self.kind in types.INTEGERS and "unsigned" in self.definition
        return Column(self.name, types.lake_type(self.name, self.kind, unsigned, self.precision, self.scale))

    @property
    def labels(self) -> list[str]:
        """Of an ENUM or SET. The catalog shows a character of four bytes as '?'."""
        quoted = re.findall(r"'((?:''|[^'])*)'", self.definition)
        return [re.sub(r"''|\\.", lambda found: _ESCAPES.get(found[0], found[0]), label) for label in quoted]

    @property
    def selected(self) -> str:
        """An expression that the server prints exactly. It rounds a plain FLOAT, and sends a BIT as bytes."""
        if self.kind == "float" or (self.kind == "double" and self.definition != "double"):
            return f"CAST({quote(self.name)} AS DOUBLE)"
        return f"{quote(self.name)} + 0" if self.kind == "bit" else quote(self.name)


@dataclass(frozen=True)
class MySqlKeyPart:
    column: MySqlColumn
    descending: bool


@dataclass(frozen=True)
class MySqlTable:
    name: TableName
    columns: tuple[MySqlColumn, ...]
    key: tuple[MySqlKeyPart, ...]

    @property
    def schema(self) -> TableSchema:
        key = (KeyPart(part.column.name, part.descending, part.column.kind in _ORDERED_KINDS) for part in self.key)
        return TableSchema(tuple(column.landed for column in self.columns), tuple(key))


def quote_table(name: TableName) -> str:
    return f"{quote(name.database)}.{quote(name.table)}"


def list_tables(connection: Connection) -> list[TableName]:
    rows = connection.query(
        "SELECT table_schema, table_name FROM information_schema.tables WHERE table_type = 'BASE TABLE'"
    )
    return sorted(TableName(*row) for row in rows if row[0] not in SYSTEM_DATABASES)


def size(connection: Connection, name: TableName) -> TableSize:
    sql = f"SELECT table_rows, avg_row_length FROM information_schema.tables WHERE {_THIS_TABLE}"
    rows, row_bytes = next(iter(connection.query(sql, name.database, name.table)), (0, 0))
    return TableSize(int(rows or 0), int(row_bytes or 0))


def describe(connection: Connection, name: TableName) -> MySqlTable:
    # The catalog hides the columns that a user may not read. This fails instead.
    connection.query(f"SELECT * FROM {quote_table(name)} LIMIT 0")
    _require_full_log(connection, name)
    columns = _columns(connection, name)
    key = connection.query(
        f"SELECT column_name, collation FROM information_schema.statistics WHERE {_THIS_TABLE} "
        "AND index_name = 'PRIMARY' ORDER BY seq_in_index",
        name.database,
        name.table,
    )
    if not key:
        raise TableError("It has no primary key, and such tables are not supported yet. Add one, or exclude the table.")
    parts = tuple(MySqlKeyPart(columns[column], order == "D") for column, order in key)
    for part in parts:
        _require_distinct_values(part.column)
    return MySqlTable(name, tuple(columns.values()), parts)


def _columns(connection: Connection, name: TableName) -> dict[str, MySqlColumn]:
    rows = connection.query(
        "SELECT column_name, data_type, column_type, numeric_precision, numeric_scale, character_set_name, "
        "collation_name "
        f"FROM information_schema.columns WHERE {_THIS_TABLE} ORDER BY ordinal_position",
        name.database,
        name.table,
    )
    columns = {}
    for column, kind, definition, precision, scale, charset, collation in rows:
        if charset and charset not in types.UTF8 and _longest_character(connection, charset) > 1:
            raise types.unsupported_charset(column, charset)
        if kind == "decimal" and int(precision) > types.WIDEST_DECIMAL and "zerofill" in definition:
            raise TableError(f"Column {column} is a ZEROFILL decimal of over 38 digits. Drop the ZEROFILL.")
        text = definition.decode() if isinstance(definition, bytes) else definition
        columns[column] = MySqlColumn(column, kind, text, int(precision or 0), int(scale or 0), charset, collation)
    return columns


def _longest_character(connection: Connection, charset: str) -> int:
    sql = "SELECT maxlen FROM information_schema.character_sets WHERE character_set_name = %s"
    return int(connection.value(sql, charset))


def _require_distinct_values(column: MySqlColumn) -> None:
    """Two keys that differ in MySQL must differ in the lake."""
    if column.charset not in {None, "latin1", "ascii", *types.UTF8}:
        raise types.unsupported_charset(column.name, str(column.charset))
    if column.kind in ("enum", "set") and "" in column.labels:
        raise TableError(f"The key column {column.name} has an empty label, which looks like no label. Rename it.")


def _require_full_log(connection: Connection, name: TableName) -> None:
    """Every change to the table must be in the binlog, in the order in which it became visible."""
    sql = f"SELECT engine FROM information_schema.tables WHERE {_THIS_TABLE}"
    for (engine,) in connection.query(sql, name.database, name.table):
        if engine != "InnoDB":
            raise TableError(
                f"It uses the {engine} engine, which is not supported yet. "
                f"Run `ALTER TABLE {quote_table(name)} ENGINE = InnoDB`, or exclude the table."
            )
    if str(name) != str(name).lower() and connection.value("SELECT @@lower_case_table_names") == "2":
        raise TableError(
            "With lower_case_table_names=2 the binlog may spell its name in another case, which is not supported yet. "
            "Give it a name in lower case, or exclude it."
        )
    cascading = connection.query(
        "SELECT constraint_name FROM information_schema.referential_constraints "
        "WHERE constraint_schema = %s AND table_name = %s "
        "AND (delete_rule IN ('CASCADE', 'SET NULL') OR update_rule IN ('CASCADE', 'SET NULL'))",
        name.database,
        name.table,
    )
    if cascading:
        raise TableError(
            f"Its foreign key {cascading[0][0]} cascades. InnoDB does not log the rows that a cascade changes, and "
            "following them is not supported yet. Make the key RESTRICT, or exclude the table."
        )
