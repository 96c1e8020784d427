"""What differs between Debezium's connectors: the `source` block, and the form of each type.

`mysql` and `postgresql` each describe one connector, in the terms of `fields`.
"""
