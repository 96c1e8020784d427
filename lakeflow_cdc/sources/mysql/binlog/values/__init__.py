"""Decodes the column values in row events."""
