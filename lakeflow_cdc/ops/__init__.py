"""Commands that look at a pipeline without moving data."""
