"""The keys of a PostgreSQL source, and the URL that `init` makes them from."""
