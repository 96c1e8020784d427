"""What all formats do through Spark SQL. Start with `table`, the base class of every table."""
