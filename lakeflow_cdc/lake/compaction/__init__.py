"""Plans and runs the compaction of a table's files.

`plan` chooses the files, `progress` divides the plan into steps, and `run` carries out a step. On the fast path, a task
does the work with `rewrite` and `external_sort`.
"""
