"""The `erase` command, which removes deleted rows from the lake's history and from the state."""
