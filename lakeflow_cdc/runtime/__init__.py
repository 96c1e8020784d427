"""Starts, watches and stops the jobs.

`jobs` runs each job alone. `supervisor` is `run`, with `restarts`. `run_once` is `run --once`, with `sharing`.
`services` opens Spark and Kafka for them, and `recording` records their runs.
"""
