"""Lets a query name landed tables as `database.table`, without putting them in anyone's catalog."""

from collections.abc import Iterator, Mapping

import pyarrow as pa
import sqlglot
from sqlglot import exp

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import open_control
from lakeflow_cdc.lake import open_lake
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.spark_sql import SparkSource, quote
from lakeflow_cdc.model.tables import TableName


def run_query(config: PipelineConfig, spark: SparkSource, query: str) -> pa.Table:
    lake = open_lake(config, spark)
    copies = open_control(config, lake.session).copies.read()
    resolved = resolve(
        query, {table.name: lake.table(table.name).sql_name for table, one in copies.items() if one.copy}
    )
    return lake.session().sql(resolved).toArrow()


def resolve(query: str, landed: Mapping[TableName, str]) -> str:
    """Only the names are replaced. The rest reaches Spark as it was typed."""
    try:
        statements = [tree for tree in sqlglot.parse(query, "spark") if tree]
    except sqlglot.errors.SqlglotError as error:
        raise LakeflowError(f"Cannot read the query: {str(error).splitlines()[0]}") from error
    if len(statements) != 1 or not _only_reads(statements[0]):
        raise LakeflowError("`sql` takes one SELECT or DESCRIBE. A landed table must change only with its source.")
    for start, end, text in sorted(_edits(statements[0], landed), reverse=True):
        query = query[:start] + text + query[end:]
    return query


def _only_reads(tree: exp.Expr) -> bool:
    return isinstance(tree, exp.Query | exp.Describe | exp.Values) and not tree.find(exp.DML, exp.DDL)


def _edits(tree: exp.Expr, landed: Mapping[TableName, str]) -> Iterator[tuple[int, int, str]]:
    by_name = {(name.database.lower(), name.table.lower()): sql_name for name, sql_name in landed.items()}
    for table in tree.find_all(exp.Table):
        if not table.db or table.catalog or (table.db.lower() == "delta" and table.name.startswith("/")):
            continue
        sql_name = by_name.get((table.db.lower(), table.name.lower()))
        if sql_name is None:
            known = ", ".join(sorted(map(str, landed))[:20]) or "none yet"
            raise LakeflowError(f"No table {table.db}.{table.name} has landed. These have: {known}.")
        # Without an alias, `orders.id` would no longer resolve. These clauses have to come before one.
        bare = not any(table.args.get(part) for part in ("alias", "version", "sample", "pivots"))
        alias = f" AS {quote(table.name)}" if bare and not isinstance(table.parent, exp.Describe) else ""
        yield table.args["db"].meta["start"], table.this.meta["end"] + 1, sql_name + alias
    for column in tree.find_all(exp.Column):
        if (column.db.lower(), column.table.lower()) in by_name:
            yield column.args["db"].meta["start"], column.args["table"].meta["start"], ""
