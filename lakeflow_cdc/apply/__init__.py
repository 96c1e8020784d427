"""Merges the topic's changes into the lake."""
