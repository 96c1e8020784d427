"""Records consistent cuts in `_cdc_commits`.

`cutter` decides which targets are in each cut, `target_versions` supplies their versions, and `writer` writes the rows.
"""
