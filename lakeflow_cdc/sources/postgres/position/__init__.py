"""Positions in the WAL, the slot and the publication."""
