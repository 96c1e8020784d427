"""Reads and writes the control tables."""
