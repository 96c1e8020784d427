"""Tables as the catalog describes them.

definition.py    the frozen description of a table, which capture stores
catalog.py       reads those descriptions, with catalog_types.py for the columns' types
eligibility.py   whether a table may be published, and whether it can be read
to_lake.py       the lake's schema for a table, with types.py for one column
comparison.py    what the difference between two descriptions means for the lake
"""
