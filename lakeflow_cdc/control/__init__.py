"""The control tables: what has been copied, and what has been applied."""
