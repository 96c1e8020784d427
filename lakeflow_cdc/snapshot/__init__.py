"""Copies tables in chunks, each exact at a position of the log."""
