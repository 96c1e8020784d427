"""MySQL and MariaDB as a source. Start at `source.py`, which implements the protocol with these packages:

    config/     the source's keys in the pipeline file
    client/     the connection, TLS, and the steps that decode packets into Arrow
    checks/     whether a server and its tables can be replicated
    schema/     a table's definition, and the lake schema that it maps to
    snapshot/   splitting a table into chunks, and reading a chunk
    binlog/     decoding the binlog into segments of changes
    ddl/        parsing DDL, and applying it to a definition
    position/   binlog positions and GTIDs: where to start, where to resume after a failover, and the lag

A chunk comes from `MySqlSession.table`, through `snapshot/table_reader.py` and `snapshot/resultset.py`.
A change comes from `MySqlSource.changes`, through `binlog/events.py` and `binlog/reader.py`.
"""
