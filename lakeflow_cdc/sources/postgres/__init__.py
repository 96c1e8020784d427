"""PostgreSQL as a source. Start at `source.py`, which implements the protocol with these packages:

    config/     the source's keys in the pipeline file
    client/     the connection, and TLS
    checks/     whether a server and its tables can be replicated
    schema/     a table's definition, the lake schema that it maps to, and what a change of it means
    values/     turning the text of values into Arrow, for chunks and changes alike
    snapshot/   splitting a table into chunks, and reading a chunk
    stream/     decoding the slot's stream into segments of changes
    position/   positions in the WAL, the slot and the publication, and where to resume after a restart or a failover

`sample.py` is the source of `run --sample`, which needs no slot.

A chunk comes from `PostgresSession.table`, through `snapshot/table_reader.py`.
A change comes from `PostgresSource.changes`, through `stream/reader.py`.
"""
