"""The embedded Spark, broker and demo server."""
