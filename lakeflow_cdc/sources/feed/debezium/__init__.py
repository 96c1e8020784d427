"""Reads Debezium's JSON messages.

`reader` parses a message. It converts a column by the message's schema with `fields`, or by a type from the pipeline
file with `types`. `stamps`, `headers` and `blanks` each interpret one part of a message.
"""
