"""Decides how a table follows a schema change.

`policy` decides whether a route can follow in place, and what its rule's `schema_changes` makes of the change.
`shared_target` plans the change in a target that has sibling routes or history, and
`deletion` finds the rows that a statement removed.
"""
