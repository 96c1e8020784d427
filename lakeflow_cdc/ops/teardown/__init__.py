"""`teardown`: deletes what a pipeline has made.

`job` has the order of the work, and `results` what it reports. `sources`, `tables`, `topics` and `state` each find
what is the pipeline's in one place, as steps that delete it.
"""
