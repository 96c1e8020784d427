"""What the product takes for equal text, beside the server's own `=`, in every collation."""

import random
from collections import defaultdict
from itertools import product
from string import ascii_letters

from lakeflow_cdc.apply.cascades.replay import compared
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.sources.mysql.schema.collations import comparison_of

PRINTABLE = [chr(code) for code in range(32, 127)]
# Letters that some language takes for one another, expansions, contractions, and what is ignored or weighs as a space.
PIECES = [
    *"aAeéuüÜyYvwiIıİjsßæäåøöñйиかカｶー ",
    *("ss", "ae", "aa", "ue", "oe", "ch", "Ch", "cH", "ll", "dž", "ǆ", "ﬁ", "fi", "e\u0301", "и\u0306", "l·"),
    *("\0", "\x01", "\t", "-", "\xad", "\xa0", "\u200b", "\u3000", "界", "🧪", "🍣", "?"),
]


def collations(db):
    """A name of MariaDB's may serve several character sets."""
    listed = db.sql("SELECT * FROM information_schema.collation_character_set_applicability")
    names = sorted({row[2 if len(row) > 2 else 0] for row in listed} - {"binary"})
    return [name for name in names if "uca1400" not in name or name.startswith("utf8mb4")]


def classes(texts, keys):
    found = defaultdict(set)
    for text, key in zip(texts, keys, strict=True):
        found[key].add(text)
    return set(map(frozenset, found.values()))


def equal_in_server(cursor, collation, texts):
    """Those that a column can hold, and their classes as an index has them, which is what a cascade goes by."""
    for table, index in (("parents", "UNIQUE"), ("children", "KEY")):
        cursor.execute(f"CREATE TEMPORARY TABLE {table} (n INT, v VARCHAR(20) COLLATE {collation}, {index} (v))")
        cursor.executemany(f"INSERT IGNORE INTO {table} VALUES (%s, %s)", list(enumerate(texts)))
    cursor.execute("SELECT CONVERT(c.v USING utf8mb4), p.n FROM children c STRAIGHT_JOIN parents p ON p.v = c.v")
    held, parents = zip(*cursor.fetchall(), strict=True)
    cursor.execute("DROP TEMPORARY TABLE parents, children")
    return held, classes(held, parents)


def test_sort_keys_miss_no_equal_texts_and_confirm_no_unequal_ones(db):
    dice, wrong = random.Random(0), {}
    db.sql("CREATE TABLE t (id INT PRIMARY KEY)")
    with db.source.connect() as session, db.server.connect(db.name) as link, link.cursor() as cursor:
        table = session.table(TableName(db.name, "t"))
        for name in (name for name in collations(db) if not comparison_of(name).is_bytewise):
            texts = ["", *PIECES, *("".join(dice.choices(PIECES, k=dice.randint(2, 3))) for _ in range(200))]
            held, wanted = equal_in_server(cursor, name, texts)
            keys = dict(zip(held, table.sort_keys(name, held), strict=True))
            in_lake = {text: (key, compared(text, comparison_of(name))) for text, key in keys.items()}
            missed = [equal for equal in wanted if len({keys[text] for text in equal}) > 1]
            mistaken = [group for group in classes(in_lake, in_lake.values()) if not any(map(group.issubset, wanted))]
            if missed or mistaken:
                wrong[name] = missed[:3], mistaken[:3]
            # A few collations weigh more texts alike than they take for equal, which can only cost a copy.
            if name.startswith(("utf8", "latin1")) and not name.endswith("_ai_cs"):
                assert classes(keys, keys.values()) == wanted, name
    assert not wrong, "\n".join(map(str, wrong.items()))


def test_server_need_not_be_asked_about_bytes_or_about_ascii_in_the_common_collations(db):
    dice, hows = random.Random(0), [comparison_of(name) for name in collations(db)]
    pairs = [*map("".join, product(ascii_letters[:26], repeat=2)), *PRINTABLE, ""]
    simple = [how for how in hows if how.is_simple_in_ascii or how.is_bytewise]
    assert {db.sql("SELECT @@collation_database")[0][0], "latin1_swedish_ci"} <= {how.collation for how in simple}
    with db.server.connect(db.name) as link, link.cursor() as cursor:
        for how in simple:
            texts = [*pairs, *("".join(dice.choices(dice.choice([PRINTABLE, "aAcChH -"]), k=3)) for _ in range(300))]
            held, wanted = equal_in_server(cursor, how.collation, texts + PIECES * how.is_bytewise)
            assert classes(held, [compared(text, how) for text in held]) == wanted, how.collation
