"""Runs the steps of a batch in rounds, and records each step before and after it writes.

In calling order: `catch_up` picks the routes and the headers, `rounds` plans each round, `scheduler` keeps the records,
and `dispatcher` starts the work. `retries` decides how a failed step is tried again, and `timer` lands waiting changes
when no batch comes.
"""
