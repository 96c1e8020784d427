"""Reads the chunks of a wave in Spark tasks."""
