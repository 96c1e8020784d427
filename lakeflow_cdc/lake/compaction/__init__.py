"""Plans and runs the compaction of a table's files."""
