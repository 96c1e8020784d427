"""Works out what DDL did, from its text. Only listed forms are understood, and any other word leads to a gap.

Parsing: `tokens` splits the text, and `words` is a cursor over the tokens. `statements` finds the tables that any
statement may affect. `forms` parses the statements that are understood, with `clauses`, `columns`, `references` and
`partitions` for their parts.

Applying: `effects` applies a statement to the known definitions. It uses `altering` for one table and `shadows` for
online schema change tools. `altering` relies on `column_charsets`, on `defaults` for the values of new columns, and on
`widening` for whether old values survive. Last, `outcome` turns the effects into schema changes and gaps.
"""
