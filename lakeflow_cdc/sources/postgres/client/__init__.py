"""The connection to a server. psycopg is imported only once a connection is made, since it is an extra.

connection.py           `Connection`, and the choice among several hosts
login.py                what libpq is given to connect, TLS included
failures.py             whether an error is an outage, a table's or the job's
certificate_advice.py   how to trust a server that TLS has refused
"""
