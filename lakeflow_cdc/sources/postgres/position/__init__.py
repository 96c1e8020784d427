"""Positions in the WAL, the slot and the publication.

lsn.py            maps LSNs to positions
transactions.py   asks which transactions are open, and which are visible
slot.py           reads, creates and drops the slot
publication.py    creates the product's own publication, and keeps the right tables in it
beginning.py      makes both, for a first run and after a break
resume.py         finds where capture resumes, by what continuity.py can tell of the WAL
holdings.py       what the pipeline keeps on the server, for `status` and `teardown`
"""
