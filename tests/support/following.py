"""Runs DDL on a table, follows the log in memory, and judges the result by the server's own rows and catalog."""

from lakeflow_cdc.model.log.segment import Gap
from lakeflow_cdc.model.names import TableName
from tests.support.memory import replay


def follow(db, change, table="t"):
    """The gaps that it leaves in the table, and its alterations. With no gap, the rows must end equal."""
    name = TableName(db.name, table)
    with db.source.connect() as session:
        (rows, schema), start, known = db.whole(session, name), session.position(), session.definitions()
    change() if callable(change) else db.sql(change)
    segments = db.segments(start, known)
    gaps = [gap for segment in segments for gap in segment.gaps if gap.touches(name)]
    schema_changes = [
        schema_change for segment in segments for schema_change in segment.schema_changes if schema_change.table == name
    ]
    if any(schema_change.rows is not None for schema_change in schema_changes) and _loses_rows(
        db, rows, segments, name, schema
    ):
        gaps.append(Gap(start, "Apply counts the rows, and finds that the shadow lacks some."))
    if not gaps:
        assert db.differences(table, replay(db, rows, segments, name, schema)) == []
        assert [schema, *filter(None, (schema_change.schema for schema_change in schema_changes))][-1] == db.task(
            table
        ).schema
    return gaps, schema_changes


def copies_for(db, statements):
    """Those of the statements that cost `t` a copy, with why."""
    ends = []

    def run():
        with db.source.connect() as session, db.server.connect(db.name) as connection, connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
                while cursor.nextset():
                    pass
                ends.append((session.position(), statement))

    gaps, _ = follow(db, run)
    return [(next(statement for end, statement in ends if gap.position < end), gap.reason) for gap in gaps]


def _loses_rows(db, rows, segments, name, schema):
    """As a copy with INSERT IGNORE does where MariaDB checks a JSON column."""
    index, counted = next(
        (n, schema_change.rows)
        for n, segment in enumerate(segments)
        for schema_change in segment.schema_changes
        if schema_change.rows is not None
    )
    checks = "json_valid" in db.sql(f"SHOW CREATE TABLE {name.table}")[0][1]
    return checks and counted < len(replay(db, rows, segments[:index], name, schema))
