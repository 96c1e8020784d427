"""The lake: the table formats, behind one protocol.

In reading order:

- `protocol`: `Lake` and `LakeTable`, which are all that the jobs use.
- `table_format` and `formats`: what a format registers, and the registry. No other module imports a format.
- `sql/`: the base class of all tables, which works through Spark SQL.
- `files/`: the fast path, which reads and writes a table's files with pyarrow.
- `delta/` and `iceberg/`: the formats.
- `adoption/`: readying a table that another tool has loaded.
- `comparison`: how a table differs from its source. It pairs rows with the joins in `equality`.
- `compaction/`, `metadata/` and the remaining modules: work on tables that is the same for every format.

A new format is a package beside `delta`, with:

1. A subclass of `SqlTable`. It needs the abstract methods, and the methods of `LakeTable` that `SqlTable` lacks.
2. A `Lake`, which returns those tables.
3. A subclass of `Signatures`, and one of `Adopter`.
4. A `TableFormat`, and its entry in `formats.FORMATS`.
5. Its jars in `local/jars.json`, in a set for each version of Spark, such as `spark-4.1-iceberg`.

The fast path is optional. For it, the table overrides `open_for_appends` and `file_table`. If the format has an S3
client of its own, see `storage/s3/catalogs.py`, which passes the encryption settings on only for Iceberg.
"""
