"""The `remove` command, which deletes from the lake the tables and views that no longer change.

`job` is the command and its request. `choice` decides what may be removed, and what that deletes. `metadata` takes the
removed tables out of `_cdc_status` and `_cdc_commits`.
"""
