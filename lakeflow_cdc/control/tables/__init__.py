"""Reads and writes the control tables.

copies.py is the snapshot job's table, applied.py is apply's, and requests.py has the users' requests. Each table is
kept in a `Store`, which is a folder (store.py) or a catalog (catalog_store.py).
"""
