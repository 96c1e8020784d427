"""Decides which tables need a copy, and records the start of each copy."""
