"""Finding the rows on which an expression fails, in one pass."""

import pytest

from lakeflow_cdc.model.rules.table_rule import TableRule, TargetSpec
from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.rules.expressions import derived_where_possible, failing_expression, settings_of, transformed

ROWS = "SELECT id, ELT(id + 1, '1', 'x', '0', NULL) AS s FROM RANGE(4)"


@pytest.fixture
def ansi(spark):
    session = spark.newSession()
    session.conf.set("spark.sql.ansi.enabled", "true")
    return session


def spec_of(spark, where=None, **derive):
    derived = tuple(Column(name, spark.sql(ROWS).selectExpr(sql).dtypes[0][1]) for name, sql in derive.items())
    return TargetSpec(TableRule(where=where, derive=tuple(derive.items())), derived, settings_of(spark))


def failures(rows, spec):
    return {key: name for key, name in rows.select("id", failing_expression(spec)).collect() if name}


@pytest.mark.parametrize(
    ("expression", "failing"),
    [
        ("CAST(s AS INT)", {1}),
        ("CAST(s AS INT) + 10 DIV CAST(s AS INT)", {1, 2}),  # Spark computes a repeated part only once.
        ("CAST(s AS INT) BETWEEN 0 AND 5", {1}),
        ("NULLIF(CAST(s AS INT), 1)", {1}),
        ("IF(s = '0', RAISE_ERROR(s), id)", {2}),
        ("TO_DATE(CONCAT('2026-01-0', s), 'yyyy-MM-dd')", {1, 2}),
        ("TRANSFORM(ARRAY(s), part -> CAST(part AS INT))", {1}),
        ("NAMED_STRUCT('n', ARRAY(7, 8)[id])", {2, 3}),
        ("1 DIV 0", {0, 1, 2, 3}),
        ("TRY_CAST(s AS INT)", set()),
    ],
)
def test_each_row_on_which_a_derived_column_fails_is_found(ansi, expression, failing):
    assert failures(ansi.sql(ROWS), spec_of(ansi, n=expression)) == dict.fromkeys(failing, "derive.n")


@pytest.mark.parametrize("is_compiled", ["true", "false"])
def test_where_comes_first_and_the_other_rows_can_be_transformed(ansi, tmp_path, is_compiled):
    ansi.conf.set("spark.sql.codegen.wholeStage", is_compiled)
    ansi.sql(ROWS).write.parquet(str(tmp_path / "rows"))
    rows = ansi.read.parquet(str(tmp_path / "rows"))
    spec = spec_of(ansi, "CAST(s AS INT) >= 0", same="CAST(s AS INT)", n="10 DIV (CAST(s AS INT) * (id - 3))")
    assert failures(rows, spec) == {1: "where", 2: "derive.n"}
    assert transformed(rows.where(failing_expression(spec).isNull()), spec).collect() == [(0, "1", 1, -3)]


def test_a_column_that_fails_leaves_the_other_derived_columns_alone(ansi):
    spec = spec_of(ansi, "CAST(s AS INT) >= 0", share="10 DIV CAST(s AS INT)", twice="2 * CAST(s AS INT)")
    rows = derived_where_possible(ansi.sql(ROWS), spec).collect()
    assert rows == [(0, "1", None, 10, 2), (2, "0", "derive.share", None, 0)]


def test_an_error_in_reading_is_not_a_failing_row(ansi, tmp_path):
    ansi.sql(ROWS).coalesce(1).write.parquet(str(tmp_path / "rows"))
    rows = ansi.read.parquet(str(tmp_path / "rows"))
    next((tmp_path / "rows").glob("*.parquet")).unlink()
    with pytest.raises(Exception, match="does not exist"):
        failures(rows, spec_of(ansi, n="CAST(s AS INT)"))
