"""The work that apply does on its targets between batches."""
