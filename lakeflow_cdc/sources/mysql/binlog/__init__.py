"""The binary log, from the socket to Arrow."""
