"""The `status` command and the Prometheus metrics."""
