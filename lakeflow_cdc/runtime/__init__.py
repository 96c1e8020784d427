"""Starts, watches and stops the jobs together."""
