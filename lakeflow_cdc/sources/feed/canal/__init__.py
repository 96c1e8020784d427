"""Reads Canal's flat messages."""
