"""Files on a disk or in an object store, reached without Spark.

- `folder`: `Folder`, which the rest of the product uses, and `STORES`, which picks a store by the location's scheme.
- `store`: what a store must provide. `disk` and `s3` implement it.
- `delta`: a reader and writer of Delta's log, built on `Folder`.
- `cache`, `file_ids` and `private`: small helpers.

To add an object store, subclass `FileStore`, list it in `STORES`, and give `Folder` the settings that the store needs.
Then let `config.values` accept the scheme. The other uses of `S3_SCHEME` show where else a scheme matters.
"""
