"""Reads and writes Delta's log without Spark."""
