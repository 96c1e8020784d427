"""Maps each MySQL type to its lake type, for both the catalog and the binlog."""

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema import source_types

INTEGERS = {"tinyint", "smallint", "mediumint", "int", "bigint"}
TEXTS, BINARIES, SPATIAL = source_types.TEXTS, source_types.BINARIES, source_types.SPATIAL
SIZED = {"char", "varchar", "binary", "varbinary"}
DATES = {"date", "datetime", "timestamp"}
UTF8 = {"utf8mb4", "utf8mb3", "utf8"}
ADDRESSES = {"uuid", "inet4", "inet6"}  # MariaDB's types that are bytes in the binlog and text in a SELECT
WIDEST_DECIMAL = 38

_FIXED_LAKE_TYPES = {
    "year": "int",
    "float": "float",
    "double": "double",
    "date": "date",
    "datetime": "timestamp_ntz",
    "timestamp": "timestamp",
    "vector": "array<float>",
    **dict.fromkeys(TEXTS | ADDRESSES | {"time", "enum", "set", "json"}, "string"),
    **dict.fromkeys(BINARIES | SPATIAL, "binary"),
}

KINDS = INTEGERS | {"bit", "decimal", *_FIXED_LAKE_TYPES}


def lake_type(column: str, kind: str, unsigned: bool = False, precision: int = 0, scale: int = 0) -> str:
    if kind == "bigint":
        return "decimal(20,0)" if unsigned else "bigint"
    if kind in INTEGERS:
        return "bigint" if kind == "int" and unsigned else "int"
    if kind == "bit":
        return {1: "boolean", 64: "decimal(20,0)"}.get(precision, "bigint")
    if kind == "decimal":
        return f"decimal({precision},{scale})" if precision <= WIDEST_DECIMAL else "string"
    if kind not in _FIXED_LAKE_TYPES:
        raise TableError(f"Column {column} has the type {kind}, which is not supported. Exclude the table.")
    return _FIXED_LAKE_TYPES[kind]
