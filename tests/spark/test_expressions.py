"""A rule's expression must give the same value whenever it is evaluated, however its functions are spelt."""

import pytest

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema.table import Column
from lakeflow_cdc.rules.expressions import type_of

COLUMNS = [Column("v", "int"), Column("current_user", "int"), Column("select", "int")]


@pytest.mark.parametrize(
    "expression",
    [
        "now()",
        "`now`()",
        "`NOW` ()",
        "`current_date`",
        "`current_user`()",
        "now/* a comment */()",
        "now -- a comment\n()",
        "IDENTIFIER('now')()",
        'identifier ( "current_date" ) ()',
        "DATE /* a comment */ 'today'",
        "`date`('today')",
    ],
)
def test_function_of_the_moment_is_refused_in_every_spelling(spark, expression):
    with pytest.raises(TableError, match="is not deterministic"):
        type_of(spark, expression, COLUMNS)


def test_name_that_is_computed_is_refused(spark):
    with pytest.raises(TableError, match="Write the name itself"):
        type_of(spark, "IDENTIFIER('n' || 'ow')()", COLUMNS)


@pytest.mark.parametrize(
    "expression",
    ["`abs`(v)", "`select` + 1", "IDENTIFIER('v')", "length('now() -- `now`()')", "v /* now() */", "length('today')"],
)
def test_quoted_column_or_text_that_reads_like_such_a_function_is_accepted(spark, expression):
    assert type_of(spark, expression, COLUMNS) == "int"
