"""The commands that inspect or repair a pipeline. Each has a module or a package of its name.

`resnapshot` also has `pause` and `resume`, and `sample` is `run --sample`. `requests` has apply do the work of the
commands that change landed tables. `paths` serves `check` and `status`.
`rejected_rows` has what `verify` and `erase` do about rejected rows.
"""
