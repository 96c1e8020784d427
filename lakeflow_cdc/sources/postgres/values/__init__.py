"""Turns values, as PostgreSQL prints them, into the lake's types.

convert.py   the columns of a batch, for chunks and changes alike
scalars.py   one column of any type that is not an array
arrays.py    takes the text of arrays apart
escapes.py   backslashes, in arrays and in COPY's fields
money.py     whether the server's money can land
"""
