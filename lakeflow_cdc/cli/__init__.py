"""The command line (`main`), the entry points for Databricks and spark-submit, and the text that they print."""
