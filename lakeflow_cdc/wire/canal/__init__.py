"""Reads and writes Canal's flat messages."""
