"""All that knows MySQL."""
