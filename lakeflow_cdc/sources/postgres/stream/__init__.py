"""Reads the slot's stream. The path of one change:

1. wire.py        ReplicationStream   receives pgoutput's messages, and answers the server
2. gathering.py   Gatherer            collects their changes, which framing.py finds, into a `Stretch` of batch.py
3. reader.py      LogReader           waits until its commits are visible, and has the catalog read
4. segments.py    SegmentCutter       cuts it into segments around DDL
5. history.py     SchemaHistory       says which table and columns a message is of
6. tuples.py      decode_changes      turns one table's messages into row images

messages.py has the forms of the messages, and encodings.py converts their texts to UTF-8.
lineage.py finds where a table with a new name came from.

The history stores the definitions of entries.py. It learns of DDL from watch.py, finds a message's columns with
matching.py, describes a change of columns with schema_changes.py, and leaves new tables to arrivals.py.
freshness.py says through what time the stream is complete.
"""
