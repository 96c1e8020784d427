"""Runs the steps of a round, and records them before and after they write."""
