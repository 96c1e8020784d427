"""The rules of one route, after the pipeline file has been resolved."""
