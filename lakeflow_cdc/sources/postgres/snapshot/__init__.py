"""Splits a table into chunks, and reads them."""
