"""The lake: the table formats, behind one protocol.

In reading order:

- `protocol`: `Lake` and `LakeTable`, which are all that the jobs use.
- `table_format` and `formats`: what a format registers, and the registry. No other module imports a format.
- `sql/`: the base class of all tables, which works through Spark SQL.
- `files/`: the fast path, which reads and writes a table's files with pyarrow.
- `delta/` and `iceberg/`: the formats.
- `compaction/`, `metadata/` and the remaining modules: work on tables that is the same for every format.

To add a format, write a package with a `TableFormat`, a `Lake`, a subclass of `SqlTable` and a subclass of
`Signatures`, and list it in `formats`.
"""
