"""The `demo` command. `run` drives it, and `shop` is the database that it replicates, on MySQL or PostgreSQL."""
