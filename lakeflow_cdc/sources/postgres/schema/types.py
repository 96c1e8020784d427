"""Maps each PostgreSQL type to its lake type."""

from functools import lru_cache

from lakeflow_cdc.model.schema.table import array_of, element_of
from lakeflow_cdc.sources.postgres.schema.definition import PgType

DATES = {"date", "timestamp", "timestamptz"}
SPATIAL = {"geometry", "geography"}
VECTORS = {"vector", "halfvec"}
MODIFIER_HEADER = 4  # The modifier of a numeric or a text is this much more than what it says.

_WIDEST_DECIMAL = 38
_SCALE_SIGN = 1 << 10  # A scale is a signed number of 11 bits.
_FIXED_LAKE_TYPES = {
    "bool": "boolean",
    "int2": "int",
    "int4": "int",
    "int8": "bigint",
    "oid": "bigint",
    "float4": "float",
    "float8": "double",
    "money": "decimal(19,2)",
    "date": "date",
    "timestamp": "timestamp_ntz",
    "timestamptz": "timestamp",
    **dict.fromkeys({"bytea", *SPATIAL}, "binary"),
    **dict.fromkeys(VECTORS, "array<float>"),
}


@lru_cache(4096)
def lake_type(described: PgType) -> str:
    if described.element:
        element = lake_type(described.element)
        return "string" if described.dimensions > 1 or element_of(element) else array_of(element)
    if digits := numeric_digits(described):
        precision, scale = digits
        if 0 <= scale <= precision <= _WIDEST_DECIMAL:
            return f"decimal({precision},{scale})"
    return _FIXED_LAKE_TYPES.get(described.kind, "string")


def numeric_digits(described: PgType) -> tuple[int, int] | None:
    """Return the precision and the scale, if the type is a numeric that declares them."""
    if described.kind != "numeric" or described.modifier < MODIFIER_HEADER:
        return None
    precision, scale = divmod(described.modifier - MODIFIER_HEADER, 1 << 16)
    return precision, (scale ^ _SCALE_SIGN) - _SCALE_SIGN


def landed_element(described: PgType) -> PgType | None:
    """Return the type of the elements, if the type is an array that lands as one."""
    return described.element if element_of(lake_type(described)) else None


def innermost(described: PgType) -> PgType:
    """Return the type itself, or for an array the type of its values."""
    return innermost(described.element) if described.element else described


def may_become_null(described: PgType) -> bool:
    """Return whether the type has values that its lake type cannot hold: NaN, or a year that is out of range."""
    return described.kind in DATES or (described.kind == "numeric" and lake_type(described) != "string")
