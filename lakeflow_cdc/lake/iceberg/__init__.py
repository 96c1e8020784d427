"""Iceberg tables.

In reading order:

- `format` and `lakes`: the entry in the registry, and opening a sink.
- `table`: a table through Spark. `listing` and `rewrites` serve its compaction, and `history` its expiry and thinning.
- `catalog` and `rest`: a table in a catalog, whose metadata pyiceberg reads.
- `path`: a table in a folder, whose metadata is read and written without Spark.
- `files` and `deletes`: the fast path, for a table in a folder.
- `handles`, `hadoop_commit`, `snapshot_writer`, `manifests`, `avro`, `schemas` and `statistics`: that table's metadata.
- `expiry`: deleting that table's unused files.
- `signatures`: signing commits with a job's fencing token. `stored_files`: listing the files of all versions.
"""
