"""Carries out a step in the lake, under the table's lock.

`executor` takes the lock, and repeats the work if need be. It hands a merge to the `merge` package, a swap to `swap`, a
schema change to `alter`, and a removal to `removal`. `target` has what a swap and a schema change share, and `rejects`
has the rejected rows follow those two. `step_errors` decides what an error means for the step, and `meter` counts the
merges for the metrics.

`difference` is the swap of a comparing copy, and `kept_values` carries kept columns over into a new copy. `rewrite`
brings a target's rows under an edited rule, and `retry` then judges the rejected rows again.
"""
