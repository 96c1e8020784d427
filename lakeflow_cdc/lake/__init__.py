"""The table formats, behind one protocol."""
