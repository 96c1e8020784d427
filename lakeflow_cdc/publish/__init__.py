"""What the lake offers on top of the landed tables: their status, consistent reads, and views."""
