"""What the pipeline file's rules mean for each table."""
