"""The databases that a pipeline reads, behind one protocol."""
