"""Counts each table's failures, and decides when its work is tried again."""
