"""The control tables: what has been copied, what has been applied, and what people have asked for."""
