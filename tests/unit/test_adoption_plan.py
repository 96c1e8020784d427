"""What `adopt` decides to change in a foreign table, and when it leaves the table alone."""

import pytest

from lakeflow_cdc.lake.adoption import consent
from lakeflow_cdc.lake.adoption.foreign import RENAMING, ForeignColumn, ForeignTable
from lakeflow_cdc.lake.adoption.plan import plan_for
from lakeflow_cdc.lake.sql import datetimes
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.model.schema.table import RESERVED_COLUMNS, Column, KeyPart, TableSchema

FEATURES = ("deletion-vectors", "type-widening", "column-mapping", "timestamp-ntz")


def plan(stored, landed, *allowed, layout=None, lacks=FEATURES, hidden=(), **more):
    """Both tables have an int `k`, and then these columns."""
    table = ForeignTable(
        tuple(ForeignColumn(*column) for column in {"k": "int", **stored}.items()),
        lacks={feature: f"the readers without {feature} are lost" for feature in lacks},
        widens=lambda old, new: (old, new) == ("smallint", "int"),
        is_plain_name=lambda name: " " not in name,
        **more,
    )
    schema = TableSchema(tuple(Column(*column) for column in {"k": "int", **landed}.items()), (KeyPart("k"),))
    return plan_for(table, schema, layout or Layout(), allowed, hidden)


def test_a_usual_table_needs_no_consent_and_hears_what_vectors_would_save():
    result = plan({"at": "timestamp"}, {"at": "timestamp_ntz"})
    assert (result.obstacles, result.features, result.rewrites, result.in_utc) == ((), (), False, True)
    assert result.changes == ("It gains the columns _cdc_position, _cdc_op, _cdc_committed_at.",)
    assert "as if it were in UTC: at" in result.warnings[0]
    assert "allow `deletion-vectors`, with which the readers without deletion-vectors are lost" in result.warnings[1]


def test_only_what_is_needed_of_the_allowed_is_done():
    result = plan({}, {}, *consent.CONSENTS)
    assert (result.features, result.rewrites) == (("deletion-vectors",), False)
    assert result.changes[0] == "It gains `deletion-vectors`, so the readers without deletion-vectors are lost."


@pytest.mark.parametrize(
    ("stored", "feature"), [({"v": "smallint"}, "type-widening"), ({"V": "int"}, "column-mapping")]
)
def test_a_feature_or_else_a_rewrite_ends_a_difference(stored, feature):
    [obstacle] = plan(stored, {"v": "int"}).obstacles
    assert f"Allow `{feature}`, with which the readers without {feature} are lost. Or allow `rewrite`" in obstacle
    outcomes = [plan(stored, {"v": "int"}, *allowed) for allowed in ([feature], ["rewrite"], [feature, "rewrite"])]
    assert [(item.features, item.rewrites) for item in outcomes] == [
        ((feature,), False),
        ((), True),
        ((feature,), False),
    ]
    in_iceberg = plan(stored, {"v": "int"}, lacks=())
    assert (in_iceberg.obstacles, in_iceberg.rewrites) == ((), False)


def test_a_rewrite_that_is_needed_anyway_spares_the_features():
    stored, landed = {"v": "smallint", "flag": "boolean"}, {"v": "int", "flag": "int"}
    [obstacle] = plan(stored, landed, "type-widening").obstacles
    assert "flag is boolean for int" in obstacle
    result = plan(stored, landed, "type-widening", "rewrite")
    assert (result.features, result.rewrites) == ((), True)


def test_a_feature_that_a_rule_turns_off_stays_off():
    [obstacle] = plan({"V": "int"}, {"v": "int"}, "column-mapping", ruled_out=("column-mapping",)).obstacles
    assert "turn `column-mapping` off" in obstacle


def test_no_column_is_dropped_without_its_own_consent():
    [obstacle] = plan({"loaded_at": "date"}, {}, "rewrite", "column-mapping").obstacles
    assert "loaded_at. To drop them, allow `drop-columns`" in obstacle
    assert "It loses the columns loaded_at." in plan({"loaded_at": "date"}, {}, "drop-columns", "rewrite").changes


def test_a_column_that_a_rule_hides_leaves_the_files_too():
    [obstacle] = plan({"ssn": "string"}, {}, "drop-columns", lacks=(), hidden=["ssn"]).obstacles
    assert "Its files hold ssn, which a rule hides. Allow `rewrite`" in obstacle
    assert plan({"ssn": "string"}, {}, "drop-columns", "rewrite", lacks=(), hidden=["ssn"]).rewrites


def test_a_rewrite_does_not_stand_in_for_the_mapping_that_a_name_needs():
    assert "needs column mapping" in plan({}, {"a b": "int"}, "rewrite").obstacles[0]
    assert plan({}, {"a b": "int"}, "column-mapping").features == ("column-mapping",)


def test_a_table_stores_all_of_its_datetimes_in_one_way():
    landed = {"a": "timestamp_ntz", "b": "timestamp_ntz"}
    assert "b is timestamp for" in plan({"a": "timestamp_ntz", "b": "timestamp"}, landed, lacks=()).obstacles[0]
    assert plan({"a": "timestamp"}, landed, lacks=()).in_utc
    assert plan({}, {}).in_utc  # so that a later DATETIME needs no feature
    assert not plan({}, {}, lacks=()).in_utc
    assert plan({"a": "timestamp"}, landed, "timestamp-ntz").obstacles
    converted = plan({"a": "timestamp"}, landed, "timestamp-ntz", "rewrite")
    assert (converted.in_utc, converted.features, converted.rewrites) == (False, ("timestamp-ntz",), True)


def test_the_rules_must_arrange_it_as_it_is():
    partitions = (Partition("k", "bucket", 8),)
    assert "put `partition_by: ['bucket(8, k)']` in its rule" in plan({}, {}, partition_by=partitions).obstacles[0]
    assert not plan({}, {}, partition_by=partitions, layout=Layout(partition_by=partitions)).obstacles
    by_text = plan({"v": "string"}, {"v": "string"}, partition_by=(Partition("v"),), partitions_by="int".__eq__)
    assert "of its rules is empty. Allow `rewrite`" in by_text.obstacles[0]
    assert "take `cluster_by` out" in plan({}, {}, cluster_by=(), layout=Layout(cluster_by=("k",))).obstacles[0]


def test_a_column_that_old_partitions_refer_to_must_stay():
    def obstacles(stored, landed):
        return plan(stored, landed, "rewrite", "drop-columns", lacks=(), lasting_columns=frozenset(stored)).obstacles

    assert "partitioned by day" in obstacles({"day": "date"}, {})[0]
    assert obstacles({"day": "date"}, {"day": "int"})
    assert not obstacles({"DAY": "date"}, {"day": "date"})


def test_what_an_earlier_call_has_done_is_not_planned_again():
    ours = {column.name: column.lake_type for column in RESERVED_COLUMNS}
    assert plan({"v": "int", **ours}, {"v": "int"}).changes == ()
    halfway = plan({f"{RENAMING}V": "int", **ours}, {"v": "int"}, lacks=())
    assert halfway.changes == (f"These columns are renamed: {RENAMING}V to v.",)


def test_a_condition_is_converted_only_where_it_names_the_column():
    converted = datetimes.over_stored("`a``b` > `c` AND `s` = '`a``b`'", ["a`b"])
    assert converted == f"{datetimes.landed_sql('`a``b`')} > `c` AND `s` = '`a``b`'"


def test_array_of_datetimes_needs_its_feature_before_anything_is_changed():
    stored, landed = {"times": "array<timestamp>"}, {"times": "array<timestamp_ntz>"}
    [obstacle] = plan(stored, landed, "rewrite").obstacles
    assert "Allow `timestamp-ntz`, or exclude the column" in obstacle
    assert plan(stored, landed, "rewrite", "timestamp-ntz").features == ("timestamp-ntz",)
