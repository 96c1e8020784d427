"""Delta tables.

In reading order:

- `format`: the entry in the registry.
- `table`: a table through Spark, in a catalog or a folder. `replace_keys`, `tuning` and `vector_setting` serve it.
- `path`: a table in a folder, whose log is read and written without Spark, by `storage.delta`.
- `files`, `vectors` and `statistics`: the fast path.
- `rewrite` and `rewrite_plan`: compaction through Spark.
- `signatures`: signing commits with a job's fencing token. `stored_files`: listing the files of all versions.
"""
