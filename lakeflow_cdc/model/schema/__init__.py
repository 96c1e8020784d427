"""The columns and keys of source tables and targets."""
