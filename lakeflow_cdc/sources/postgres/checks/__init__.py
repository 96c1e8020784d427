"""Whether a server and its tables can be replicated, with the statement that mends each problem."""
