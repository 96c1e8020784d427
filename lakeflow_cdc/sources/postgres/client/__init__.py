"""The connection to a server. psycopg is imported only once a connection is made, since it is an extra."""
