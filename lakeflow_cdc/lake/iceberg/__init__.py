"""Iceberg tables.

In reading order:

- `format` and `lakes`: the entry in the registry, and opening a sink.
- `table`: a table through Spark. `listing` and `rewrites` serve its compaction, and `history` its expiry and thinning.
- `opened`: a table whose metadata is read and committed without Spark, through the protocol in `operations`.
- `path`, `hadoop_commit` and `expiry`: such a table in a folder. `catalogs/` has such a table in a catalog.
- `files` and `deletes`: the fast path. `partitioning` and `properties` say what a table asks of it.
- `metadata`, `handles`, `snapshot_writer`, `manifests`, `avro`, `schemas` and `statistics`: a table's metadata.
- `adopter` and `equality_deletes`: readying a table that another tool has loaded.
- `signatures`: signing commits with a job's fencing token. `stored_files`: listing the files of all versions.
"""
