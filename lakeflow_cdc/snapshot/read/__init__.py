"""Reads the chunks of a wave in Spark tasks.

wave_reader.py runs on the driver, and wave.py is what it sends to the tasks. There, chunk_reader.py reads each chunk,
with backfill.py and rate_limit.py. labelling.py adds a shard's label, if the shard shares its staging table.
comparing.py keeps only the rows that differ from the target's, for a comparing copy.
"""
