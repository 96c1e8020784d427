"""What the pipeline file's rules mean for each table.

matching.py finds the rules that match a table, and routing.py adds them up for each route. validation.py checks the
result against the table. masking.py and expressions.py apply it to rows. inheritance.py, exposure.py and unmatched.py
make sure that what a rule hides does not get out another way.
"""
