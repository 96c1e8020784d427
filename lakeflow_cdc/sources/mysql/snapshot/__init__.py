"""Reads the chunks of a MySQL table."""
