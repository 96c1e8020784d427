"""Reads the topics through Spark, and indexes their message headers."""
