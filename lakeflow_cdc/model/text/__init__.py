"""Quoting and matching of names and values, for SQL, YAML, globs and terminals."""
