"""Keeps two processes from running one job or writing one table.

locks.py hands out the locks. On a disk they are file locks (range_lock.py). Elsewhere a job also holds a lease
(lease.py), which can pass to a successor while the job is paused. The job then learns of that from its fencing token
(fencing_token.py). fence.py uses the token and open_writes.py to refuse or detect the old job's late writes.
"""
