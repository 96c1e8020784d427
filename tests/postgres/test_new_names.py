"""What the rules hide stays hidden under a new name, though the WAL holds no DDL."""

from tests.support.postgres.schema import PostgresSchema

COLUMNS = "(id int PRIMARY KEY, email text)"
BEFORE = f"""
CREATE TABLE orders {COLUMNS} PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF orders DEFAULT;
CREATE TABLE secret (id int PRIMARY KEY, pin text); CREATE TABLE plain {COLUMNS};
CREATE TABLE vault (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE shelf PARTITION OF vault DEFAULT;
CREATE TABLE hid_loose {COLUMNS}; CREATE TABLE hid_parent {COLUMNS}; CREATE TABLE hid_keyless (id int, email text);
CREATE TABLE replaced {COLUMNS};
CREATE TABLE gathering {COLUMNS} PARTITION BY RANGE (id); INSERT INTO orders VALUES (1, 'a@example.com')
"""
LATER = """
ALTER TABLE orders DETACH PARTITION part; ALTER TABLE vault DETACH PARTITION shelf; ALTER TABLE secret RENAME TO open;
ALTER TABLE gathering ATTACH PARTITION hid_loose DEFAULT; CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (hid_parent);
ALTER TABLE hid_keyless RENAME TO keyed; ALTER TABLE keyed ADD PRIMARY KEY (id);
CREATE TABLE selected AS TABLE part; ALTER TABLE selected ADD PRIMARY KEY (id);
DROP TABLE replaced; CREATE TABLE replaced (LIKE orders INCLUDING ALL); CREATE TABLE harmless (id int PRIMARY KEY)
"""
ORIGINS = {
    "part": "orders, where a rule hides",
    "shelf": "vault, which is excluded",
    "open": "secret, which is excluded",
    "gathering": "hid_loose, where a rule hides",
    "keyed": "hid_keyless, where a rule hides",
    **dict.fromkeys(("heir", "selected", "replaced"), "may be a copy of another table"),
}


def test_each_way_to_a_new_name_stops_the_table_that_would_show_hidden_data(rig):
    name = rig.db.name
    rig.rules = [{"match": match, "columns": {"exclude": ["email"]}} for match in ("*.orders", "*.hid_*")]
    rig.db.keys["exclude"] = [f"{name}.secret", f"{name}.vault"]
    rig.db.play(BEFORE)
    rig.pipeline().snapshot()  # so that capture has only what the beginning has stored
    rig.db.play(LATER)
    statuses = {status.table.partition(".")[2]: status for status in rig.pipeline().run(once=True).tables}
    reasons = {table: statuses[table].reason or "" for table in ORIGINS}
    assert {table: reason for table, reason in reasons.items() if ORIGINS[table] not in reason} == {}
    assert {statuses[table].state for table in ORIGINS} == {"stopped"}
    assert {statuses[table].state for table in ("orders", "plain", "harmless")} == {"live"}


def test_a_wider_include_lands_an_old_table_but_not_one_that_got_its_name_since(rig):
    other = PostgresSchema.create(rig.db.server, f"{rig.db.name}_other")
    rig.rules = [{"match": "*.orders", "columns": {"exclude": ["email"]}}]
    rig.db.play(f"CREATE TABLE orders {COLUMNS}")
    other.play(f"CREATE TABLE old {COLUMNS}; CREATE TABLE staged {COLUMNS}")
    rig.pipeline().run(once=True)
    other.play(f"TRUNCATE old; ALTER TABLE staged RENAME TO moved; CREATE TABLE new {COLUMNS}")
    rig.db.keys["include"] = [f"{rig.db.name}*.*"]
    states = {status.table.partition(".")[2]: status.state for status in rig.pipeline().run(once=True).tables}
    assert states == {"orders": "live", "old": "live", "moved": "stopped", "new": "stopped"}
