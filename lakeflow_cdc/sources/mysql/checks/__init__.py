"""Checks whether a server and its tables can be replicated."""
