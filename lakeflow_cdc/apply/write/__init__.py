"""Carries out a step in the lake, under the table's lock.

`executor` takes the lock, and repeats the work if need be. It hands a merge to the `merge` package, a swap or a schema
change to `target`, and a removal to `removal`. `step_errors` decides what an error means for the step.
"""
