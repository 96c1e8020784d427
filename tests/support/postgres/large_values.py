"""A table whose updates leave values out of the WAL, and random writes to it."""


def large():
    """SQL for a new value, which PostgreSQL stores out of line."""
    return "repeat(md5(random()::text), 70)"


def table_of_documents(db, rows, name="t"):
    db.sql(
        f"CREATE TABLE {name} (id int PRIMARY KEY, v int, a text, b text);"
        f"ALTER TABLE {name} ALTER a SET STORAGE EXTERNAL, ALTER b SET STORAGE EXTERNAL;"
        f"INSERT INTO {name} SELECT n, 0, {large()}, {large()} FROM generate_series(1, {rows}) n"
    )


def random_write(db, dice, keys):
    key, other = dice.choice(keys), dice.choice(keys)
    move = f"UPDATE t SET id = {other} WHERE id = {key} AND NOT EXISTS (SELECT FROM t WHERE id = {other})"
    swap = "; ".join(
        f"UPDATE t SET id = {new} WHERE id = {old}" for old, new in ((key, 1000), (other, key), (1000, other))
    )
    writes = [
        *[move, swap] * 2,
        f"UPDATE t SET v = v + 1 WHERE id IN ({key}, {other})",
        f"UPDATE t SET {dice.choice('ab')} = {dice.choice([large(), large(), 'NULL'])} WHERE id = {key}",
        f"INSERT INTO t VALUES ({key}, 0, {large()}, {large()}) ON CONFLICT DO NOTHING",
        f"DELETE FROM t WHERE id = {key}",
    ]
    db.sql(dice.choice(writes))
