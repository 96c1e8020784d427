"""Builds SQL conditions over any number of columns.

Spark's optimiser turns a list of conditions into a chain as deep as the list is long, however it was bracketed, and
some hundreds overflow its stack. So the first few stay separate, which lets Spark skip files, and the rest are packed
into one condition.
"""

from collections.abc import Sequence

from lakeflow_cdc.model.text.spark_sql import quote

ALONE = 32  # how many conditions stay separate


def alike(first: str, second: str, names: Sequence[str]) -> list[str]:
    """Return conditions that the rows under two aliases are equal in the columns, where NULL equals NULL."""
    conditions = [f"{first}.{quote(name)} <=> {second}.{quote(name)}" for name in names[:ALONE]]
    if rest := names[ALONE:]:
        left, right = (
            ", ".join(f"{alias}.{quote(name)} AS c{index}" for index, name in enumerate(rest))
            for alias in (first, second)
        )
        conditions.append(f"STRUCT({left}) = STRUCT({right})")
    return conditions


def any_of(conditions: Sequence[str]) -> str:
    rest = [f"ARRAY_CONTAINS(ARRAY({', '.join(conditions[ALONE:])}), TRUE)"] if conditions[ALONE:] else []
    return " OR ".join([*conditions[:ALONE], *rest])
