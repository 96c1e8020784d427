"""Records consistent cuts in `_cdc_commits`."""
