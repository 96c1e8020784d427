"""The definitions of MySQL tables, and the lake schemas that they map to.

`definition` has the classes, and `catalog` reads them from the server. `to_lake` turns a definition into a lake schema,
using `types` and `keys`. Each other module covers one feature of a table.
"""
