"""The progress of each route and each job, as the control tables record it.

chunks.py and copy.py describe a copy, and progress.py what the snapshot job and apply record about it. route_state.py
joins those records, and works out which of the states in states.py the route is in. recopy_policy.py says when a new
copy needs approval, and failures.py when failed work is retried.
schema_policy.py applies `schema_changes` to a new copy, approval.py ties an approval to one change, and deadline.py
says how long a waiting route can still catch up. route_queries.py answers questions about many routes.
comparison.py says when a new copy compares the source with the target, and so writes only what differs.
rewrite_policy.py says which edits to a rule are carried out on the target's rows, with no new copy.
"""
