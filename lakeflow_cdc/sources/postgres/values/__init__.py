"""Turns values, as PostgreSQL prints them, into the lake's types."""
