"""The databases and feeds that a pipeline reads.

    protocol.py      what the jobs need from a source: `ChangeSource`, and `TableSource` for a readable database
    source_type.py   what a type of source registers
    registry.py      the types of source, by the `type` in the pipeline file; `open_source`
    mysql/           MySQL and MariaDB, a `TableSource`
    feed/            Kafka topics that Debezium or Canal writes, a `ChangeSource` with no tables to read

A new type of source is a package beside `mysql`, with:

1. A subclass of `config.source.SourceConfig`, for its keys in the pipeline file.
2. A `TableSource`, with its `TableSession` and `TableReader`. A source that has only changes is a `ChangeSource` with
   a `ReplaySession` instead, and its config sets `is_readable` to False.
3. A `SourceType` that names the config and the source, and its entry in `registry.SOURCE_TYPES`.

The source maps its log's coordinates to `Position`s that rise in commit order. Anything else that it needs in order
to resume goes into `Cursor.state` and into its tables' definitions, which capture stores but never interprets.
"""
