"""Reads the chunks of a MySQL table.

Start at `table_reader`, which builds its queries with `key_sql` and decodes the rows with `resultset`. Before a read,
`visibility` and `xa_commits` wait until every logged commit is visible.
"""
