"""The metadata tables `_cdc_status` and `_cdc_commits`."""
