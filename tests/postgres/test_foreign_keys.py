"""The foreign keys that `erase` follows."""


def test_each_key_that_changes_rows_is_listed_once_and_by_its_roots(db):
    db.sql(
        """CREATE TABLE parent ("A" int, b char(2), PRIMARY KEY ("A", b)) PARTITION BY LIST (b);
        CREATE TABLE parent_rest PARTITION OF parent DEFAULT;
        CREATE TABLE child (y char(2), x int, FOREIGN KEY (y, x) REFERENCES parent (b, "A") ON DELETE CASCADE)
            PARTITION BY LIST (x);
        CREATE TABLE child_rest PARTITION OF child DEFAULT;
        CREATE TABLE reset (x int, y char(2), FOREIGN KEY (x, y) REFERENCES parent_rest ON DELETE SET DEFAULT);
        CREATE TABLE strict (x int, y char(2), FOREIGN KEY (x, y) REFERENCES parent)"""
    )
    keys = [key for key in db.source.logged_foreign_keys() if key.table.database == db.name]
    assert [(key.table.table, key.columns, key.parent.table, key.parent_columns, key.on_delete) for key in keys] == [
        ("child", ("y", "x"), "parent", ("b", "a"), "cascade"),
        ("reset", ("x", "y"), "parent", ("a", "b"), "set null"),
    ]
    assert [comparison.pads for comparison in keys[0].comparisons] == [True, False]
