"""Moves the source's log into the topic."""
