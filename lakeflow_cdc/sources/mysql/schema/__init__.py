"""The definitions of MySQL tables, and the lake schemas that they map to."""
