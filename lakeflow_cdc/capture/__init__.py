"""Moves the source's log into the topic.

job.py has the loop, which starts where resume.py says. Each segment of the log passes through masking.py and
children.py, and group.py turns it into messages. isolation.py and crash_counter.py keep one table's failure from ending
capture. standby.py decides when a second capture takes over.
"""
