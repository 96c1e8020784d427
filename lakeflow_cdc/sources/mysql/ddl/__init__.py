"""Works out what DDL did, from its text. Only listed forms are understood, and any other word makes it a gap."""
