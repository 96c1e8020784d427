"""Whether a server and its tables can be replicated, with the statement that mends each problem.

server.py        `find_problems`, which every job calls first, and `check` too. It creates nothing.
access.py        the login, a replication connection, and a pooler in the way
settings.py      `wal_level` and the server's other settings
synchronous.py   whether commits would wait for capture
slots.py         the slot, and whether a slot and a WAL sender are free
publication.py   the publication, and the right to create it
failover.py      whether the slot would survive a failover to the other hosts
services.py      what differs on a managed service
table.py         what replicating a table costs
"""
