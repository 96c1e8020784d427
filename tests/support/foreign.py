"""Tables as other tools load them: Delta as Spark's JDBC reader gives it, and Iceberg as Flink's upserts leave it."""

import uuid

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import functions as F

from lakeflow_cdc.apply.read.decode import spark_schema
from lakeflow_cdc.lake.iceberg.schemas import with_id
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.text.spark_sql import quote

_TIMES = "spark.sql.parquet.outputTimestampType"
_AS_UTC = "CAST(CONCAT({}, 'Z') AS timestamp)"
# What Spark 4.1 with Connector/J 9.4 makes of a column, as SQL over its landed value. Other types land alike.
_BY_JDBC = {
    "tinyint(1)": "{} <> 0",
    "tinyint": "CAST({} AS tinyint)",
    "tinyint unsigned": "CAST({} AS smallint)",
    "smallint": "CAST({} AS smallint)",
    "year": "MAKE_DATE({}, 1, 1)",
    "time": _AS_UTC.format("'1970-01-01 ', {}"),
    "datetime": _AS_UTC,
}


def load_as_another_tool(rig, table):
    """Writes the rows that the source's table has now to its target, in files that are not sorted."""
    with rig.db.source.connect() as session:
        rows, schema = rig.db.whole(session, TableName(rig.db.name, table))
    rows = rows.select([column.name for column in schema.columns])
    frame, target = rig.spark.createDataFrame(rows, spark_schema(rows.schema)), rig.target(table)
    if rig.sink.startswith("iceberg"):
        write_as_flink(frame, target, schema.key_names)
        return
    declared = rig.db.sql(
        "SELECT column_name, data_type, column_type, character_maximum_length FROM information_schema.columns "
        f"WHERE table_schema = DATABASE() AND table_name = '{table}' ORDER BY ordinal_position"
    )
    write_delta(frame.select(*(by_jdbc(*column) for column in declared)), target)


def by_jdbc(name, kind, whole_type="", length=None):
    """The column with the type and the metadata that the JDBC reader gives it. An ENUM is a CHAR to that reader."""
    value = _BY_JDBC.get(whole_type) or _BY_JDBC.get(kind + " unsigned" * ("unsigned" in whole_type), "{}")
    metadata = {"isSigned": False, "scale": 0, "isTimestampNTZ": False, "jdbcClientType": kind.upper()}
    if kind in ("char", "enum", "varchar"):
        metadata["__CHAR_VARCHAR_TYPE_STRING"] = f"{'varchar' if kind == 'varchar' else 'char'}({length})"
        value = value if kind == "varchar" else f"RPAD({{}}, {length})"
    return F.expr(value.format(quote(name))).alias(name, metadata=metadata)


def write_delta(frame, table, files=2):
    """With Spark's defaults, so with INT96 times."""
    writer = _shuffled(frame, files).write.format("delta")
    conf = frame.sparkSession.conf
    usual = conf.get(_TIMES)
    conf.set(_TIMES, "INT96")
    try:
        if table.location:
            writer.save(table.location)
        else:
            table.run(f"CREATE DATABASE IF NOT EXISTS {table.database}")
            writer.saveAsTable(table.sql_name)
    finally:
        conf.set(_TIMES, usual)


def write_as_flink(frame, table, key_names):
    """The key is required and identifies a row. Half of the rows are written twice, around an equality delete."""
    columns = (f"{quote(name)} {kind}{' NOT NULL' * (name in key_names)}" for name, kind in frame.dtypes)
    if table.database:
        table.run(f"CREATE DATABASE IF NOT EXISTS {table.database}")
    table.run(
        f"CREATE TABLE {table.sql_name} ({', '.join(columns)}) USING iceberg "
        "TBLPROPERTIES ('format-version' = '2', 'write.upsert.enabled' = 'true')"
    )
    table.run(f"ALTER TABLE {table.sql_name} SET IDENTIFIER FIELDS {', '.join(map(quote, key_names))}")
    _shuffled(frame, 2).writeTo(table.sql_name).append()
    again = frame.where(F.hash(*map(quote, key_names)) % 2 == 0)
    delete_by_equality(table, again.select(*map(quote, key_names)).toArrow())
    again.coalesce(1).writeTo(table.sql_name).append()


def delete_by_equality(table, keys):
    """Commits through Iceberg's own library, since Spark's SQL writes no such file."""
    spark = table.session()
    iceberg = spark._jvm.org.apache.iceberg
    loaded = iceberg.spark.Spark3Util.loadIcebergTable(spark._jsparkSession, table.sql_name)
    ids = spark.sparkContext._gateway.new_array(spark._jvm.int, keys.num_columns)
    for index, name in enumerate(keys.column_names):
        ids[index] = loaded.schema().findField(name).fieldId()
    sink = pa.BufferOutputStream()
    pq.write_table(keys.cast(pa.schema(map(with_id, keys.schema, ids))), sink, store_decimal_as_integer=True)
    content, path = sink.getvalue().to_pybytes(), f"{loaded.location()}/data/{uuid.uuid4()}-deletes.parquet"
    stream = loaded.io().newOutputFile(path).create()
    stream.write(content)
    stream.close()
    described = iceberg.FileMetadata.deleteFileBuilder(loaded.spec()).ofEqualityDeletes(ids).withPath(path)
    file = described.withFormat("parquet").withFileSizeInBytes(len(content)).withRecordCount(keys.num_rows).build()
    loaded.newRowDelta().addDeletes(file).commit()


def _shuffled(frame, files):
    order = F.xxhash64(quote(frame.columns[0]))
    return frame.repartition(files, order).sortWithinPartitions(order)
