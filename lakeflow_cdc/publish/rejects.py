"""`_cdc_rejects` for a query: every route's rejected rows, and then the messages that feeds could not read."""

from collections.abc import Collection, Iterable, Mapping

from lakeflow_cdc.context import Context
from lakeflow_cdc.control.rejects import RejectRecord, RejectRecords
from lakeflow_cdc.lake.protocol import LakeTable
from lakeflow_cdc.model.names import REJECTS, TableName, rejects_of
from lakeflow_cdc.model.schema.table import COMMITTED_AT, POSITION, RESERVED_COLUMNS
from lakeflow_cdc.model.text.spark_sql import quote, text
from lakeflow_cdc.rules.expressions import FAILING, WHERE

ALL_REJECTS = TableName("", REJECTS)
# The columns of a feed's own table come first, so a query that was written for that table works here too.
_OF_MESSAGES = {"topic": "string", "partition": "int", "offset": "bigint", "timestamp": "timestamp", "table": "string"}
_OF_MESSAGES |= {"reason": "string", "key": "binary", "value": "binary", "headers": "string"}
_COLUMNS = _OF_MESSAGES | dict.fromkeys(("source", "target", "expression", "position", "row_key", "row"), "string")
_JSON_OPTIONS = {
    "ignoreNullFields": "false",
    "timeZone": "UTC",
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}


def rejects_names(context: Context, targets: Collection[TableName], query: str) -> list[TableName]:
    """Return `ALL_REJECTS` if the query may name it. Where one feed's table holds all rejects, the name means that."""
    if REJECTS not in query.lower():
        return []
    config = context.config
    may_have_rows = any(layer.on_bad_row == "reject" for rule in config.rules for layer in rule.layers)
    is_one_table = sum(target.table == REJECTS for target in targets) == 1
    return [] if is_one_table and not (may_have_rows or RejectRecords.of(config).counts()) else [ALL_REJECTS]


def rejects_query(context: Context) -> str:
    """Return SQL that a query can use in place of the name `_cdc_rejects`."""
    copies, parts = context.control.copies.read(), [f"{_select({})} WHERE FALSE"]
    for route, record in RejectRecords.of(context.config).read().items():
        if record.current:
            copy = copies[route].copy if route in copies else None
            table = context.lake.table(record.current.table)
            parts.append(_of_rows(record, table, record.current.version, copy.schema.key_names if copy else ()))
    for route in sorted(route for route in copies if route.target == rejects_of(route.table.source)):
        if (table := context.lake.table(route.target)).exists():
            values = {name: quote(name) for name in _OF_MESSAGES}
            parts.append(f"{_select(values | {'source': text(route.table.source)})} FROM {table.sql_name}")
    return f"({' UNION ALL '.join(parts)})"


def _of_rows(record: RejectRecord, table: LakeTable, version: int, key_names: Iterable[str]) -> str:
    """Return the query for one route. It shows nothing of a row on which `where` fails, since that may be hidden."""
    route, reserved = record.route, [column.name for column in RESERVED_COLUMNS]
    names = [column.name for column in table.columns() if column.name not in (FAILING, *reserved)]
    values = {
        "timestamp": COMMITTED_AT,
        "table": text(str(route.table)),
        "reason": f"CONCAT('The expression `', {FAILING}, '` fails on the row.')",
        "source": text(route.table.source),
        "target": text(str(route.target)),
        "expression": FAILING,
        "position": POSITION,
    }
    for column, shown in (("row_key", [name for name in key_names if name in names]), ("row", names)):
        if shown:
            values[column] = f"IF({FAILING} = {text(WHERE)}, NULL, {_json(shown)})"
    return f"{_select(values)} FROM {table.as_of(version)}"


def _json(names: Iterable[str]) -> str:
    options = ", ".join(text(word) for option in _JSON_OPTIONS.items() for word in option)
    return f"TO_JSON(STRUCT({', '.join(map(quote, names))}), MAP({options}))"


def _select(values: Mapping[str, str]) -> str:
    listed = (f"CAST({values.get(name, 'NULL')} AS {kind}) AS {quote(name)}" for name, kind in _COLUMNS.items())
    return f"SELECT {', '.join(listed)}"
