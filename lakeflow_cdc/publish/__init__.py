"""What the lake offers on top of the landed tables: their status, consistent reads, and views.

- `job` runs beside apply. It writes the rows of `status_rows` to `_cdc_status`, and has `views` refreshed.
- `former_names` deletes the rows that `_cdc_status` has under a renamed pipeline's earlier names.
- `query_reader` resolves the table names in a query, for `sql` and for the views.
- `rejects` builds the query that `_cdc_rejects` stands for.
- `unfollowed` finds what has left the pipeline file. It knows the views from `view_records`.
"""
