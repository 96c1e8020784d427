"""The message formats that `tail` writes."""
