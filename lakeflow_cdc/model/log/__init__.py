"""What a source's log contains: positions, row changes, schema changes and cascades."""
