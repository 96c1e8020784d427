"""Reads and writes Debezium's JSON messages."""
