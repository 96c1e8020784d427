"""Merges a step's changes into its table.

`choose` picks the path, and `prepare` has what both paths need.
`arrow` is the fast path, and `placement` spreads its merges over tasks. `spark` is Spark's
MERGE, which uses `modes`, `keyless` and `evaluation` for the cases that only it handles.
On either path, `rejects` takes out the rows on which an expression fails, and `rejected_rows` stores them.
The values that the log left out are filled in by `fast_filling` or, with Spark, by `unchanged_values`. Both follow rows
with `tracing`. `rereading` reads a row from the source again where the lake has no sure value.
`truncates` makes deletes of a TRUNCATE that shares its transaction with rows.
`comparing` has what differs in the staging table of a comparing copy.
`slow_tables` keeps the job that many tables share from waiting for a few.
`rehide` and `first_versions` change rows that have landed, for a rewrite.
"""
