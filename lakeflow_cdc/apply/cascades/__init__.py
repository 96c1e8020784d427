"""Works out the changes that foreign keys cause, which MySQL does not log.

`step` is the entry. `spark` finds the rows that a step's parent changes may reach, with `collations` to check how their
texts compare. `replay` does to those rows what InnoDB did, and `store` keeps the result for the table's own children.
"""
