"""Checks and evaluates `derive` and `where`, which are Spark SQL."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.rules.table_rule import TargetSpec
from lakeflow_cdc.model.schema.table import POSITION, Column
from lakeflow_cdc.model.spark_errors import error_class, error_summary
from lakeflow_cdc.model.text.spark_sql import quote
from lakeflow_cdc.telemetry.logs import log

if TYPE_CHECKING:
    from pyspark.sql import Column as SparkColumn
    from pyspark.sql import DataFrame, SparkSession

_SETTINGS = ("spark.sql.session.timeZone", "spark.sql.ansi.enabled")
# Spark counts these as deterministic, because they keep their value through one query. It is a regex, and not a walk
# over sqlglot's tree, because it must judge all that Spark accepts. sqlglot has a grammar of its own, and fails on
# some valid Spark SQL, which would have to be refused or let through unchecked.
_OF_THE_MOMENT = re.compile(
    r"(?<![\w.])(select\b|current_(date|time|timestamp|user)\b|session_user\b|unix_timestamp\s*\(\s*\)"
    r"|(now|curdate|localtimestamp|user|version|current_\w+|input_file_\w+|(try_)?reflect|java_method)\s*\()"
    r"|(date|timestamp\w*)\s*\(?\s*@|@\s*(as\s|::)\s*(date|timestamp)",
    re.I,
)
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_COMMENTS = re.compile(rf"({_STRING}|`[^`]*`)|--.*|/\*(?s:.*?)\*/")
_QUOTED = re.compile(
    rf"""(?:`(?P<name>[^`]*)`|\bidentifier\s*\(\s*['"](?P<identifier>[\w. ]+)['"]\s*\))(?P<call>\s*\()?|{_STRING}""",
    re.I,
)
_COMPUTED_NAME = re.compile(r"(?<![\w.])identifier\s*\(", re.I)
_MOVING_DAYS = ("now", "today", "yesterday", "tomorrow")
_STORED_AS = {"tinyint": "int", "smallint": "int"}
_UNSTORABLE = re.compile(r"(^|[<,:])(void|interval|variant|map<|tinyint|smallint|time\()|collate")
FAILING = "_cdc_expression"  # the name of the column that holds the result of `failing_expression`
WHERE = "where"  # what `failing_expression` gives for the filter. For a derived column it gives `derive.` and the name.
BAD_ROW = "A rule's expression fails"  # how the reason of a table that has stopped on a row begins


class BadRowError(TableError):
    """An expression fails on one of a table's rows."""


def settings_of(spark: "SparkSession") -> str:
    """Return the Spark settings on which the values of expressions depend."""
    return ", ".join(f"{key}={spark.conf.get(key)}" for key in _SETTINGS)


def empty_frame(spark: "SparkSession", columns: Sequence[Column]) -> "DataFrame":
    return spark.range(0).selectExpr(
        *(f"CAST(NULL AS {column.lake_type}) AS {quote(column.name)}" for column in columns)
    )


def type_of(spark: "SparkSession", expression: str, columns: Sequence[Column]) -> str:
    """Return the lake type of the expression, or raise TableError unless its value depends on one row alone.

    The error's message is the rest of a sentence that starts with the expression's name.
    """
    from pyspark.errors import PySparkException
    from pyspark.sql import functions as F

    rows, again = empty_frame(spark, columns), "A replay or a new copy would give other values"
    words = _bare_words(expression, columns)
    if _COMPUTED_NAME.search(words):
        raise TableError("has an IDENTIFIER whose name is not one plain string. Write the name itself")
    if _OF_THE_MOMENT.search(words):
        raise TableError(f"is not deterministic: it depends on the moment, the session or a subquery. {again}")
    try:
        types = rows.select(F.expr(expression)).dtypes
        # Inside an aggregate, Spark refuses what is random, and all that does not give one value for one row.
        _ = rows.select(F.count(F.isnull(F.expr(expression)))).dtypes
    except PySparkException as error:
        if "NONDETERMINISTIC" in str(error):
            raise TableError(f"is not deterministic. {again}") from None
        raise TableError(
            f"does not analyse: {error_summary(str(error)).partition(' SQLSTATE')[0].rstrip('.')}"
        ) from None
    lake_type = _STORED_AS.get(types[0][1], types[0][1])
    if _UNSTORABLE.search(lake_type):
        raise TableError(f"is of type {lake_type}, which cannot land")
    return lake_type


def _bare_words(expression: str, columns: Sequence[Column]) -> str:
    """Return the expression without comments, and with `?` for each string and each quoted column.

    A string that is one of `_MOVING_DAYS` becomes `@`. Any other quoted name loses its quotes, since it may name a
    function, as in `` `now`() `` or `` `current_date` ``.
    """
    column_names = {column.name.casefold() for column in columns}

    def replacement(match: re.Match[str]) -> str:
        name, call = match["name"] or match["identifier"], match["call"] or ""
        if name is None:
            return "@" if match[0][1:-1].strip().lower() in _MOVING_DAYS else "?"
        return "?" if name.casefold() in column_names and not call else name + call

    return _QUOTED.sub(replacement, _COMMENTS.sub(lambda match: match[1] or " ", expression))


def transformed(rows: "DataFrame", spec: TargetSpec) -> "DataFrame":
    """Return the rows that pass `where`, with the derived columns added."""
    from pyspark.sql import functions as F

    rule = spec.rule
    if not rule.expressions:
        return rows
    require_same_settings(rows.sparkSession, spec)
    derived = [value.alias(name) for name, value in _derived_values(spec)]
    return (rows.where(F.expr(rule.where)) if rule.where else rows).select("*", *derived)


def require_same_settings(spark: "SparkSession", spec: TargetSpec) -> None:
    """Raise TableError if the expressions could now give other values than they gave when the copy began."""
    if (now := settings_of(spark)) != spec.settings:
        raise TableError(
            f"Its expressions were worked out with {spec.settings}, and this Spark has {now}. "
            "Set those again and run `resume`, or run `resnapshot`."
        )


def _derived_values(spec: TargetSpec) -> list[tuple[str, "SparkColumn"]]:
    from pyspark.sql import functions as F

    values = zip(spec.rule.derive, spec.derived, strict=True)
    return [(name, F.expr(sql).cast(column.lake_type)) for (name, sql), column in values]


def failing_expression(spec: TargetSpec) -> "SparkColumn":
    """Return a column that names the first expression to fail on each row, and that is NULL if none fails.

    As in `transformed`, no column is derived for a row that `where` leaves out.
    """
    from pyspark.sql import functions as F

    name = F.lit(None).cast("string")
    for derived, value in reversed(_derived_values(spec)):
        name = F.when(_fails(value), f"derive.{derived}").otherwise(name)
    if spec.rule.where:
        name = F.when(_fails(where := F.expr(spec.rule.where)), WHERE).when(where, name)
    return name


def is_left_out(spec: TargetSpec) -> "SparkColumn":
    """Return whether the rule's `where` leaves a row out. It does not if it fails on the row."""
    from pyspark.sql import functions as F

    assert spec.rule.where
    return F.when(_fails(where := F.expr(spec.rule.where)), False).otherwise(~F.coalesce(where, F.lit(False)))


def may_read(expression: str, name: str) -> bool:
    """Return whether the expression may depend on the column. In doubt, it does."""
    word = re.escape(name.replace("`", "``"))
    return bool(re.search(rf"(?<![^\W_]){word}(?!\w)|[(,.]\s*\*|\bidentifier\b", expression, re.I))


def derived_where_possible(rows: "DataFrame", spec: TargetSpec) -> "DataFrame":
    """Do as `transformed` does, but fail on no row, and add the column FAILING.

    A row on which `where` fails is left out. A derived column is NULL where its own expression fails.
    """
    from pyspark.sql import functions as F

    if spec.rule.expressions:
        require_same_settings(rows.sparkSession, spec)
    if spec.rule.where:
        rows = rows.where(F.when(~_fails(where := F.expr(spec.rule.where)), where))
    judged = rows.withColumn(FAILING, failing_expression(replace(spec, rule=replace(spec.rule, where=None))))
    derived = (F.when(~_fails(value), value).alias(name) for name, value in _derived_values(spec))
    return judged.select("*", *derived)


def _fails(value: "SparkColumn") -> "SparkColumn":
    """Return whether computing the value raises an error.

    Spark SQL has no general `try`, but `try_to_binary` gives NULL for any error in computing its argument. It cannot
    catch an error in reading the rows, which happens outside the expression.
    """
    from pyspark.sql import functions as F

    # Spark cannot foresee this condition. So it computes no part of the value ahead of the `try`, and it moves no later
    # filter ahead of a filter on the result.
    always = F.spark_partition_id() >= 0
    return F.try_to_binary(F.when(always, F.xxhash64(value).cast("string")), F.lit("utf-8")).isNull()


def require_evaluable(rows: "DataFrame", spec: TargetSpec, key_names: Sequence[str]) -> None:
    """Raise BadRowError if an expression fails on a row."""
    from pyspark.sql import functions as F

    for fault in _faults(rows, spec):
        failing = rows.where(failing_expression(spec).isNotNull())
        found = failing.select(POSITION, *(F.to_json(F.array(quote(name))) for name in key_names)).first()
        if found is None:  # A Python function runs outside the expression that calls it.
            raise TableError(
                f"{BAD_ROW} with {fault}, and Spark cannot tell on which row. Correct the expression."
            ) from None
        position, *key = found
        if named := ", ".join(f"{name} = {value[1:-1]}" for name, value in zip(key_names, key, strict=True)):
            log.debug("The expression fails on the row with %s", named)
        raise BadRowError(
            f"{BAD_ROW} with {fault} on a row at {position}. To see the row's key, run `resume` and "
            "then apply with `--verbose`. Correct the expression (`try_cast` and `try_divide` give NULL); "
            "or set `on_bad_row: reject`, and run `resume`; or correct the row, and run `resnapshot`."
        ) from None


def _faults(rows: "DataFrame", spec: TargetSpec) -> Iterator[str]:
    """Yield the class of the error, if an expression fails on one of the rows."""
    from pyspark.sql import functions as F

    values = [F.col(quote(column.name)) for column in spec.derived]
    try:
        transformed(rows, spec).select(F.max(F.xxhash64(F.lit(0), *values))).collect()
    except TableError:
        raise
    except Exception as error:
        rows.select(F.max(F.xxhash64(*map(quote, rows.columns)))).collect()  # raises if the cause is not an expression
        yield error_class(error)
