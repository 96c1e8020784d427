"""Reads the slot's stream. The path of one change:

1. wire.py        ReplicationStream   receives pgoutput's messages, and answers the server
2. gathering.py   Gatherer            collects them into a `Stretch` of batch.py
3. reader.py      LogReader           waits until its commits are visible, and cuts it into segments around DDL
4. history.py     SchemaHistory       says which table and columns a message is of, by watch.py and matching.py
5. tuples.py      decode_changes      turns one table's messages into row images
"""
