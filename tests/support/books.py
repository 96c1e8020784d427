"""Random transactions on a table of `id` and `v`, and what each mode should hold after them, worked out in Python."""

from collections import defaultdict
from itertools import count

_VALUES = count(1)


class Book:
    def __init__(self, db, table, dice, rows=12):
        self.db, self.table, self.dice = db, table, dice
        db.fill(table, rows, values="n, n")
        self.rows = {key: key for key in range(1, rows + 1)}
        # Each transaction is a list of (before, after), of which a row is (id, v) or None. And whether it was a copy.
        self.log = [([(None, row) for row in self.rows.items()], True)]

    def write(self, transactions=12):
        for _ in range(transactions):
            statements, changes = zip(*(self._change() for _ in range(self.dice.randint(1, 4))), strict=True)
            self.db.sql(f"BEGIN; {'; '.join(statements)}; COMMIT")
            self.log.append((list(changes), False))
        self.there_and_back()

    def there_and_back(self):
        """A transaction that leaves its rows as it found them."""
        key, value = next(iter(self.rows.items()))
        self.db.sql(
            f"BEGIN; UPDATE {self.table} SET v = v + 3 WHERE id = {key}; INSERT INTO {self.table} VALUES (99, 1); "
            f"UPDATE {self.table} SET v = v - 3 WHERE id = {key}; DELETE FROM {self.table} WHERE id = 99; COMMIT"
        )
        here, there = (key, value), (key, value + 3)
        self.log.append(([(here, there), (None, (99, 1)), (there, here), ((99, 1), None)], False))

    def write_unlogged(self):
        """What only a new copy can find."""
        before = dict(self.rows)
        self.db.sql(f"SET sql_log_bin = 0; {'; '.join(self._change()[0] for _ in range(8))}")
        sides = [
            [(key, rows[key]) if key in rows else None for rows in (before, self.rows)] for key in before | self.rows
        ]
        self.log.append(([(old, new) for old, new in sides if old != new], True))

    def truncate(self):
        self.db.sql(f"TRUNCATE {self.table}")
        self.log.append(([(row, None) for row in self.rows.items()], False))
        self.rows = {}

    def _change(self):
        key, other, value = self.dice.randrange(1, 16), self.dice.randrange(1, 16), 100 + next(_VALUES)
        if key not in self.rows:
            self.rows[key] = value
            return f"INSERT INTO {self.table} VALUES ({key}, {value})", (None, (key, value))
        old = key, self.rows.pop(key)
        if self.dice.random() < 0.3 and self.rows:
            return f"DELETE FROM {self.table} WHERE id = {key}", (old, None)
        moved = key if other in self.rows else other
        self.rows[moved] = value
        return f"UPDATE {self.table} SET id = {moved}, v = {value} WHERE id = {key}", (old, (moved, value))

    def expected(self, mode, keeps=lambda _: True):
        """By id, in order: `v` for a mirror; (v, deleted); (v, ended) for each version; (op, v) for each change."""
        assert dict(self.db.sql(f"SELECT id, v FROM {self.table}")) == self.rows
        found, state = defaultdict(list), {}
        for changes, copied in self.log:
            before = dict(state)
            for old, new in ([row if row and keeps(row[1]) else None for row in pair] for pair in changes):
                updates = old and new and old[0] == new[0]
                events = [("d", *old)] if old and not updates else []
                events += [("r" if copied else "u" if updates else "c", *new)] if new else []
                for op, key, value in events:
                    state.pop(key) if op == "d" else state.update({key: value})
                    if mode == "append":
                        found[key].append((op, value))
                    elif mode == "soft_delete":
                        found[key] = [(value, op == "d")]
            for key in (key for key in before | state if before.get(key) != state.get(key) and mode == "history"):
                if key in before:
                    found[key][-1] = (before[key], "replaced" if key in state else "deleted")
                found[key] += [(state[key], None)] if key in state else []
        return {key: [value] for key, value in state.items()} if mode == "mirror" else dict(found)


def landed(rows, mode):
    """The same form, from a target's rows. Spans are checked on the way."""
    by_key = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["_cdc_position"]):
        by_key[row["id"]].append(row)
    forms = {
        "mirror": lambda row, _: row["v"],
        "soft_delete": lambda row, _: (row["v"], row["_cdc_deleted"]),
        "append": lambda row, _: (row["_cdc_op"], row["v"]),
        "history": _version,
    }
    return {key: list(map(forms[mode], key_rows, [*key_rows[1:], None])) for key, key_rows in by_key.items()}


def _version(row, following):
    start, end = row["_cdc_valid_from"], row["_cdc_valid_to"]
    assert start <= (end or start)
    assert not following or end <= following["_cdc_valid_from"]
    return row["v"], end and ("replaced" if following and end == following["_cdc_valid_from"] else "deleted")
