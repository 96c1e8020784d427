"""Delta tables.

In reading order:

- `format`: the entry in the registry.
- `table`: a table through Spark. `replace_keys`, `tuning`, `vector_setting` and `readers` serve it.
- `direct`: a table whose log is read and written without Spark, by `storage.delta`, wherever that is possible.
- `path` and `catalog`: such a table in a folder, and in a catalog. `locator` finds the folders of a catalog's tables.
- `definition`: a table's columns and rules as the log has them.
- `fast_path`: which versions of a table the fast path may write. `files`, `partitions`, `vectors` and `statistics`
  write them.
- `rewrite` and `rewrite_plan`: compaction through Spark.
- `adopter`: readying a table that another tool has loaded.
- `signatures`: signing commits with a job's fencing token. `stored_files`: listing the files of all versions.
"""
