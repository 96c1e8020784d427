"""Plans the next step of each route from message headers.

`planner` makes one route's step, with `faults` for what halts it and `foreign_keys` for the cascades that reach it.
`removals` makes the steps of routes that leave their target, and `grouping` joins steps into commits. `pacing` limits
how far a route may go in a batch, and `idle` keeps the targets with no changes out of planning.

`paths` has the reasons for Spark's MERGE that lie in a route, and `spark_reasons` records those that lie in a table.
`rewrites` makes the steps that bring a target's rows under an edited rule.
`log_search` finds the changes of a table that lie between its position and the end of the log.
"""
