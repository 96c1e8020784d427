"""What the jobs report about their work, and the hooks that observe them.

- `logs`: the product's log. `other_logs` routes the output of libraries through it.
- `progress` and `meters`: the progress bar of a copy, and the counters behind the metrics. `time_left` has the
  bar's estimate.
- `outages`: retries a job during an outage.
- `at_work`: reports which table a job is working on, so that a crash can be traced to that table.
- `failpoints`: the points at which tests inject faults.
"""
