"""Carries out a step in the lake, under the table's lock."""
