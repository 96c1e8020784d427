"""Queries and views over what is paused or has left the pipeline file."""

from tests.support.sinks import on_iceberg


@on_iceberg
def test_table_and_view_that_left_can_be_read_with_a_warning(rig, caplog):
    name = rig.db.name
    for table in ("leaves", "paused"):
        rig.db.fill(table, 2)
    views = [
        {"target": f"{name}.{view}", "sql": f"SELECT COUNT(*) AS n FROM {name}.{table}"}
        for view, table in {"old": "paused", "of_leaves": "leaves", "of_paused": "paused"}.items()
    ]
    rig.pipeline(views=views).run(once=True)

    def rows_of_status():
        return {row["target"].partition(".")[2]: row for row in rig.landed("_cdc_status", database="").to_pylist()}

    before = rows_of_status()
    pipeline = rig.pipeline(views=views[1:], sources={"main": rig.db.settings | {"exclude": ["*.leaves"]}})
    pipeline.pause(f"{name}.paused")
    status, after = pipeline.run(once=True), rows_of_status()
    assert [(table.table, table.target, table.complete_through) for table in status.unfollowed] == [
        (f"{name}.leaves", f"{name}.leaves", before["leaves"]["complete_through"]),
        (None, f"{name}.old", before["old"]["complete_through"]),
    ]
    assert {table: row["state"] for table, row in after.items()} == {
        **dict.fromkeys(("leaves", "old", "of_leaves"), "unfollowed"),
        **dict.fromkeys(("paused", "of_paused"), "paused"),
    }
    assert after["old"]["complete_through"] == before["old"]["complete_through"]

    for query, warning in {
        f"SELECT n FROM {name}.old": f"{name}.old: It has left the pipeline file",
        f"SELECT COUNT(*) AS n FROM {name}.leaves": f"{name}.leaves: It has left the pipeline file",
        f"SELECT n FROM {name}.of_leaves": f"{name}.leaves: It has left the pipeline file",
        f"SELECT n FROM {name}.of_paused": f"{name}.paused: It is paused.",
    }.items():
        caplog.clear()
        assert pipeline.sql(query).to_pylist() == [{"n": 2}]
        [message] = caplog.messages
        assert message.startswith(warning)
        assert "complete through 20" in message
