"""The progress of each route and each job, as the control tables record it."""
