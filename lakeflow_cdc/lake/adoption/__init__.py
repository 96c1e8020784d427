"""Readies a table that another tool has loaded, so that the pipeline can take it over.

- `mark`: the owner by which such a table asks the snapshot job for a comparison.
"""
