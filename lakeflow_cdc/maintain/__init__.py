"""Keeps landed tables and the pipeline's own state small and fast."""
