"""The `status` command and the Prometheus metrics.

`tables` puts the status together from the control tables, from what `inspection` finds in the targets' metadata, and
from what `jobs` makes of the jobs' records. `sources` adds the log that a source keeps for the pipeline. `metrics`
serves that status, and the counts of this process's jobs.
"""
