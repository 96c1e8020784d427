"""The connection to a MySQL server.

`connection` logs in and runs queries, with the options from `tls` and the advice from `certificate_advice`. Large
results and the binlog bypass PyMySQL's row parser: `packets` reads them in blocks, and `vectorized` has the steps that
decode its text, dates and vectors into Arrow.
"""
