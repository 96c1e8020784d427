"""Finds and tracks positions in the binlog, also across restores and failovers.

`binlog_files` and `gtid_sets` are the basics. `start` finds the position for a first run. While capture reads,
`tracker` keeps the `binlog_state` that is stored with each cursor, and `failover` uses that state to resume.

`server_monitor` watches the server beside capture. It reads the server's role with `replication`, and works out with
`freshness` through what time the binlog is complete.
"""
