"""The metadata tables `_cdc_status` and `_cdc_commits`.

`tables` writes and reads them. `cut_rows` turns consistent cuts into rows, and `cut_lookup` finds a cut among the rows.
"""
