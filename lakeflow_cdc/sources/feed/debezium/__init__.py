"""Reads Debezium's JSON messages."""
