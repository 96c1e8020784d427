"""Partitioned tables, with rows on both sides of each bound."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

from lakeflow_cdc.model.schema.table import TEXT_PREFIX

_DAYS = ["0001-01-01", "1969-12-31", "2023-12-31", "2024-01-01", "2024-02-29", "2024-03-01", "2024-03-03", "9999-12-31"]
DATES = ["NULL", "'0000-00-00'", *(f"'{day}'" for day in _DAYS)]
TIMES = [*DATES[:2], *(f"'{day} {time}'" for day in _DAYS for time in ("00:00:00", "11:59:59.999999", "12:00:00"))]
STAMPS = [time for time in TIMES if time[1:5] not in ("0001", "1969", "9999")]
NUMBERS = ["NULL", "-2147483648", "-6", "-5", "0", "9", "10", "2147483647"]


@dataclass(frozen=True)
class Scheme:
    columns: str
    by: str
    bounds: list[str]  # of p0, p1, …
    rows: list[str]

    def create(self, table):
        kind = "LESS THAN" if self.by.startswith("RANGE") else "IN"
        parts = ", ".join(f"PARTITION p{n} VALUES {kind} {bound}" for n, bound in enumerate(self.bounds))
        return (
            f"SET time_zone = '+05:45'; CREATE TABLE {table} (id INT, {self.columns}) PARTITION BY {self.by} ({parts})"
        )

    def fill(self, table):
        """Those of its rows that have a partition."""
        rows = ", ".join(f"({n}, {row})" for n, row in enumerate(self.rows))
        return f"SET sql_mode = '', time_zone = '+05:45'; INSERT IGNORE INTO {table} VALUES {rows}"


def _calls(function, *arguments):
    return [*(f"({function}('{argument}'))" for argument in arguments), "MAXVALUE"]


def _pairs(firsts, seconds):
    return [f"{first}, {second}" for first in firsts for second in seconds]


SCHEMES = {
    "number": Scheme("v INT", "RANGE (v)", ["(-5)", "(10)", "(2147483648)"], NUMBERS),
    "unsigned": Scheme(
        "v BIGINT UNSIGNED", "RANGE (v)", [f"({2**63 + 1})", "MAXVALUE"], ["0", *(str(2**63 + n) for n in (0, 1))]
    ),
    "year column": Scheme("v YEAR", "RANGE (v)", ["(1)", "(2024)", "(MAXVALUE)"], ["NULL", "0", "2023", "2024"]),
    "to_days": Scheme("v DATE", "RANGE (TO_DAYS(v))", ["(1)", *_calls("TO_DAYS", "2024-01-01", "2024-03-01")], DATES),
    "to_days of a time": Scheme("v DATETIME(6)", "RANGE (TO_DAYS(v))", _calls("TO_DAYS", "2024-03-01"), TIMES),
    "year": Scheme("v DATETIME(6)", "RANGE (YEAR(v))", ["(1970)", "(2024)", "(10000)", "MAXVALUE"], TIMES),
    "to_seconds": Scheme("v DATETIME(6)", "RANGE (TO_SECONDS(v))", _calls("TO_SECONDS", "2024-01-01 12:00:00"), TIMES),
    "seconds of a date": Scheme("v DATE", "RANGE (TO_SECONDS(v))", _calls("TO_SECONDS", "2024-01-01 12:00:00"), DATES),
    "unix_timestamp": Scheme(
        "v TIMESTAMP NULL", "RANGE (UNIX_TIMESTAMP(v))", _calls("UNIX_TIMESTAMP", "2024-01-01 00:00:00"), STAMPS
    ),
    "with a fraction": Scheme(
        "v TIMESTAMP(6) NULL",
        "RANGE (FLOOR(UNIX_TIMESTAMP(v)))",
        _calls("UNIX_TIMESTAMP", "2024-02-29 12:00:00"),
        STAMPS,
    ),
    "date column": Scheme("v DATE", "RANGE COLUMNS (v)", ["('2024-01-01')", "('2024-03-01')", "(MAXVALUE)"], DATES),
    "two columns": Scheme(
        "v INT, w DATETIME(6)",
        "RANGE COLUMNS (v, w)",
        ["(0, '2024-01-01')", "(0, '2024-03-01 12:00:00')", "(9, MAXVALUE)", "(MAXVALUE, MAXVALUE)"],
        _pairs(NUMBERS, TIMES),
    ),
    "subpartitions": Scheme(
        "v INT", "RANGE (v) SUBPARTITION BY HASH (id) SUBPARTITIONS 2", ["(0)", "(10)", "MAXVALUE"], NUMBERS
    ),
    "list": Scheme("v INT", "LIST (v)", ["(-5, NULL, 10)", "(0)", "(9, -6)"], NUMBERS),
    "list of years": Scheme("v DATE", "LIST (YEAR(v))", ["(2023, 9999)", "(2024)", "(1, 1969)"], DATES[2:]),
    "list of dates": Scheme(
        "v DATE", "LIST COLUMNS (v)", ["('2024-01-01', '0001-01-01')", "('2024-02-29')"], DATES[2:]
    ),
    "list of texts": Scheme(
        "v VARCHAR(9)",
        "LIST COLUMNS (v)",
        ["('de', 'it''s', '')", "(NULL, '${x}')"],
        ["'de'", "'it''s'", "''", "NULL", "'${x}'"],
    ),
    "list of pairs": Scheme(
        "v INT, w CHAR(2)",
        "LIST COLUMNS (v, w)",
        ["((0, 'de'), (NULL, 'fr'))", "((0, 'fr'), (9, NULL))"],
        _pairs(NUMBERS, ["'de'", "'fr'", "NULL"]),
    ),
    **{
        part.lower(): Scheme("v DATETIME(6)", f"RANGE ({part}(v))", ["(2)", "(4)", "MAXVALUE"], TIMES)
        for part in ("QUARTER", "MONTH", "DAYOFYEAR", "DAY", "WEEKDAY", "HOUR")
    },
    "dayofweek": Scheme("v DATE", "LIST (DAYOFWEEK(v))", ["(1, 7)", "(2, 3)", "(4, 5, 6)"], DATES[2:]),
}
_PARTS = {
    "QUARTER": lambda day: (day.month + 2) // 3,
    "MONTH": lambda day: day.month,
    "DAYOFYEAR": lambda day: day.timetuple().tm_yday,
    "DAYOFMONTH": lambda day: day.day,
    "DAYOFWEEK": lambda day: day.isoweekday() % 7 + 1,
    "WEEKDAY": lambda day: day.weekday(),
    "HOUR": lambda time: time.hour,
}


def meets(row, condition):
    return any(all(_passes(row[match.column], match) for match in group) for group in condition)


def is_in_doubt(row, deletion):
    has_text = any(row.get(TEXT_PREFIX + name) is not None for name in deletion.columns)
    return has_text or (deletion.sure is not None and not meets(row, deletion.sure))


def _passes(value, match):
    if value is None:
        return match.null
    if match.part:
        value = _PARTS[match.part](value)
    elif isinstance(value, datetime):
        value = (value - datetime(1970, 1, 1, tzinfo=value.tzinfo and UTC)) // timedelta(microseconds=1)
    elif isinstance(value, date):
        value = (value - date(1970, 1, 1)).days
    within = (match.start is None or value >= match.start) and (match.end is None or value < match.end)
    return within and (match.values is None or value in match.values)
