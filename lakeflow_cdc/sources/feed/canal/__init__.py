"""Reads Canal's flat messages. `reader` parses a message, and `ddl` takes hints from an ALTER TABLE."""
