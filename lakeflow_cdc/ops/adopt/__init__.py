"""`adopt`, which readies tables that another tool has loaded, and marks them for the snapshot job to compare.

`job` has the command, and `results` what it returns. `lake/adoption` plans and makes the changes to a table.
"""
