"""Finds and tracks positions in the binlog, also across restores and failovers."""
