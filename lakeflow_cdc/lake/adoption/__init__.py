"""Readies a table that another tool has loaded, so that the pipeline can take it over.

In reading order:

- `foreign`: such a table as it is found, whatever its format.
- `consent`: the changes that its user must allow.
- `plan`: deciding what to change, or why the table must be left alone.
- `adopter`: carrying out a plan. Each format has a subclass. `conversions` has the SQL for a rewrite.
- `mark`: the owner by which the readied table asks the snapshot job for a comparison.
"""
