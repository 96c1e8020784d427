"""What another engine's maintenance does to a table, with no regard for the pipeline's locks."""

from pathlib import Path

from lakeflow_cdc.model.text.spark_sql import quote, text


def compact_as_another_writer(spark, sink, table):
    data_files = "part*.parquet" if sink == "delta" else "data/*.parquet"
    before = set(Path(table.location).rglob(data_files))
    if sink == "delta":
        spark.sql(f"OPTIMIZE {table.sql_name}").collect()
    else:
        arguments = f"table => {text(table.sql_name)}, options => map('rewrite-all', 'true')"
        spark.sql(f"CALL {quote(table.catalog)}.system.rewrite_data_files({arguments})").collect()
    assert set(Path(table.location).rglob(data_files)) - before, "it found nothing to compact"
