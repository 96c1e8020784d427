"""Reads the topics, and indexes their message headers."""
