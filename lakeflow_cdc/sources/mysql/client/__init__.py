"""The connection to a MySQL server."""
