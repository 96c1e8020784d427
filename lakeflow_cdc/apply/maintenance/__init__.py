"""The work that apply does on its targets between batches.

`compaction` rewrites small files, and `thinning` removes the Iceberg snapshots between the cuts that are kept.
`inspection` checks the targets for damage, and for the changes by other writers that `outside_edits` finds.
"""
