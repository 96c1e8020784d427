"""The Kafka client, and the format of our messages.

messages.py defines every message. cluster.py makes Kafka's clients, and client.py builds a source's two topics on it.
Capture writes those topics with writer.py, and positions.py parses the compacted one. bookmarks.py and election.py
serve named consumers, and clearing.py serves `erase`.
"""
