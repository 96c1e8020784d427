"""Which tables the log says a table comes from."""

import pytest


@pytest.mark.parametrize("understood", [True, False])
def test_renames_and_copies_are_told_also_of_tables_that_are_not_included(db, understood):
    db.sql(
        "CREATE TABLE a (id INT PRIMARY KEY); CREATE TABLE b LIKE a; "
        "CREATE TABLE p (id INT PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 1"
    )
    script = (
        "RENAME TABLE a TO c, b TO a; ALTER TABLE c ADD v INT, RENAME TO d; "
        "ALTER TABLE d RENAME COLUMN v TO w; CREATE TABLE plain (id INT); CREATE TABLE IF NOT EXISTS e (LIKE d); "
        "CREATE TABLE f SELECT * FROM d; ALTER TABLE p EXCHANGE PARTITION p0 WITH TABLE a"
    )
    # After these, a name in the procedure might be that of a temporary table.
    doubt = "" if understood else "CREATE TEMPORARY TABLE w (id INT); INSERT INTO w VALUES (1);"
    db.sql(f"CREATE PROCEDURE migrate() BEGIN {doubt} {script}; END")
    start = db.position()
    db.sql("CALL migrate()")
    found = [
        (derivation.origin and derivation.origin.table, derivation.table.table, derivation.is_rename)
        for derivation in db.source.derivations(start)
    ]
    assert found == [
        ("a", "c", True),
        ("b", "a", True),
        ("c", "d", True),
        ("d" if understood else None, "e", False),
        (None, "f", False),
        ("a", "p", False),
        ("p", "a", False),
    ]
