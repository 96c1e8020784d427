"""Splits a table into chunks, and reads them.

table_reader.py   one table: whether its copy may begin, its boundaries, and its chunks' rows
key_order.py      how the server sorts a key, and which index has that order
key_sql.py        the conditions on a key
key_lists.py      the conditions for the rows that have given keys
copy_out.py       receives the rows of a SELECT, through COPY
locks.py          the lock under which a table is read
exact.py          a snapshot with an exact position, for a table that has no key
sizes.py          estimates a table's size
"""
