"""Keeps two processes from running one job or writing one table."""
