"""A pipeline's state: what has been copied, what has been applied, and what people have asked for.

Start at control.py, which opens all the parts. tables/ has the control tables, and route_states.py joins them into a
state for each route. locking/ decides which process may write, and retries/ counts each table's failures. The other
modules each keep one kind of small file in the state folder. Of those, open_requests.py carries a command's work to
apply, and route_counts.py carries the tables' metrics from a batch to the job.
"""
