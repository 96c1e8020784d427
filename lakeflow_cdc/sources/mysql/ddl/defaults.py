"""Works out the value that existing rows get in an added column."""

import math
import re
import struct
from datetime import date, datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal

from lakeflow_cdc.sources.mysql.ddl.column_charsets import CAPACITY, arrives_whole
from lakeflow_cdc.sources.mysql.ddl.columns import UNROUNDED, Default
from lakeflow_cdc.sources.mysql.ddl.context import LoggedQuery, Server
from lakeflow_cdc.sources.mysql.ddl.widening import BITS
from lakeflow_cdc.sources.mysql.ddl.words import NotUnderstoodError
from lakeflow_cdc.sources.mysql.schema import types
from lakeflow_cdc.sources.mysql.schema.definition import MySqlColumn

_UTC = "+00:00"
_DIGITS = Context(prec=200, rounding=ROUND_HALF_UP)


def value_of_old_rows(column: MySqlColumn, default: Default | None, query: LoggedQuery, server: Server) -> str | None:
    """Return the value in the form of `Origin.value`. Raise NotUnderstoodError if only the server can know it."""
    if column.generated_from or column.is_auto_increment:
        raise NotUnderstoodError
    if column.nullable and (default is None or default.kind == "null"):
        return None
    default = default or _implicit(column)
    # MySQL prints an expression with escapes, and reads it again in the session's dialect.
    _require(not default.bracketed or query.dialect.backslash_escapes or not re.search(r"[\\\x00-\x1f]", default.text))
    try:
        if column.kind in types.DATES:
            return _moment(column, default, query, server)
        if column.kind in (*types.INTEGERS, "decimal", *UNROUNDED, "bit", "year"):
            return _number(column, default)
        if column.kind == "time":
            return _time(column, default)
        if column.kind == "json":
            return _document(default, query, server)
        return _bytes(column, default) if column.kind in types.BINARIES else _text(column, default, query)
    except (ValueError, ArithmeticError):
        raise NotUnderstoodError from None


def _implicit(column: MySqlColumn) -> Default:
    """Return the default of a NOT NULL column that declares none."""
    if column.kind in (*types.TEXTS, *types.BINARIES, "set"):
        return Default("string")
    texts = {"enum": "".join(column.labels[:1]), "time": "00:00:00", "json": "null"}
    return Default("string", texts[column.kind]) if column.kind in texts else Default("number", "0")


def _matched(default: Default, pattern: str, *kinds: str) -> re.Match[str]:
    """Match the default's text against a pattern. Raise NotUnderstoodError if the text or the kind does not fit."""
    match = re.fullmatch(pattern, default.text, re.ASCII | re.S) if default.kind in kinds else None
    if match is None:
        raise NotUnderstoodError
    return match


def _number(column: MySqlColumn, default: Default) -> str:
    if column.kind == "bit":
        digits = _matched(default, r"\w+", "number", "bits", "hex")[0]
        bits = int(digits, {"bits": 2, "hex": 16}.get(default.kind, 10))
        _require(bits < 2**column.precision)
        return str(bool(bits)).lower() if column.precision == 1 else str(bits)
    if column.kind == "year":
        text = _matched(default, r"[12]\d{3}" + "|0" * (default.kind == "number"), "number", "string")[0]
        _require(text == "0" or 1901 <= int(text) <= 2155)
        return text
    if default.kind == "bits" and column.kind in types.INTEGERS:
        default = Default("number", str(int(_matched(default, "[01]{1,63}", "bits")[0], 2)))
    exponent = "([eE][+-]?[0-9]+)?" * (column.kind in UNROUNDED)
    number = Decimal(_matched(default, r"[+-]?(\d+\.?\d*|\.\d+)" + exponent, "number", "string")[0])
    _require(number >= 0 or not column.unsigned)
    return _float(column, number) if column.kind in UNROUNDED else _exact(column, number)


def _float(column: MySqlColumn, number: Decimal) -> str:
    value = float(number)
    _require(math.isfinite(value) and bool(value or not number.is_signed()))
    if (column.precision, column.scale) != (UNROUNDED[column.kind], 0):
        # These are the server's steps, whose result need not be the nearest double.
        whole, shift = math.floor(value), float(10**column.scale)
        value = whole + round((value - whole) * shift) / shift
        _require(abs(value) <= 10 ** (column.precision - column.scale) - 1 / shift)
    _require(column.kind != "float" or abs(value) < 3.4e38)
    return repr(struct.unpack("f", struct.pack("f", value))[0] if column.kind == "float" else value)


def _exact(column: MySqlColumn, number: Decimal) -> str:
    number = _DIGITS.quantize(number, Decimal(1).scaleb(-column.scale))
    if column.kind == "decimal":
        _require(number.copy_abs() < 10 ** (column.precision - column.scale))
    else:
        limit = 2 ** (BITS[column.kind] - (not column.unsigned))
        _require(-limit <= number < limit)
    return f"{number or number.copy_abs():f}".zfill(column.landed.zero_fill)


def _require(condition: bool) -> None:
    if not condition:
        raise NotUnderstoodError


def _moment(column: MySqlColumn, default: Default, query: LoggedQuery, server: Server) -> str | None:
    began = datetime(1970, 1, 1) + timedelta(seconds=query.seconds)
    if default.kind == "today" and column.kind == "date":
        return _converted(began, _UTC, query.time_zone, server).date().isoformat()
    if default.kind == "now" and column.kind != "date":
        _require((not column.fraction or query.micros is not None) and int(default.text or 0) == column.fraction)
        micros = (query.micros or 0) // 10 ** (6 - column.fraction) * 10 ** (6 - column.fraction)
        now = began + timedelta(microseconds=micros)
        if column.kind == "timestamp":
            _require(not default.bracketed)  # a bracketed default passes through local time, which may be ambiguous
            return now.isoformat(" ")
        return _converted(now, _UTC, query.time_zone, server).isoformat(" ")
    if default.kind in ("number", "string") and re.fullmatch(r"0|0000-00-00( 00:00:00(\.0*)?)?", default.text):
        return None
    if column.kind == "date":
        match = _matched(default, r"(\d{4}-\d\d-\d\d)([ T]00:00:00(\.0*)?)?", "string")
        return date.fromisoformat(match[1]).isoformat()
    clock = rf"(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d{{0,{column.fraction}}}0*)?)?)?"
    match = _matched(default, rf"(\d{{4}}-\d\d-\d\d{clock})((?<=:\d\d:\d\d)[+-]\d\d:\d\d)?", "string")
    moment, offset = datetime.fromisoformat(match[1]), match[2]
    _require(not (offset and query.dialect.mariadb))
    if column.kind == "timestamp":
        moment = _converted(moment, offset or query.time_zone, _UTC, server)
        _require(datetime(1970, 1, 2) < moment < datetime(2038, 1, 19) or not default.bracketed)
    elif offset:
        moment = _converted(moment, offset, query.time_zone, server)
    return moment.isoformat(" ")


def _converted(moment: datetime, source: str | None, target: str | None, server: Server) -> datetime:
    if source and target and (converted := server.convert(moment, source, target)):
        return converted
    raise NotUnderstoodError


def _bytes(column: MySqlColumn, default: Default) -> str:
    text = _matched(default, r"[\x00-\x7f]*", "string", "hex")[0]
    value = bytes.fromhex(text) if default.kind == "hex" else text.encode()
    _require(len(value) <= CAPACITY.get(column.kind, column.length))
    return value.ljust(column.length if column.kind == "binary" else 0, b"\0").hex()


def _time(column: MySqlColumn, default: Default) -> str:
    default = Default("string", "00:00") if (default.kind, default.text) == ("number", "0") else default
    pattern = rf"(-?)([0-7]?\d?\d):([0-5]\d)(?::([0-5]\d)(?:\.(\d{{0,{column.fraction}}})0*)?)?"
    sign, hours, minutes, seconds, fraction = _matched(default, pattern, "string").groups("")
    point = f".{fraction.ljust(column.fraction, '0')}" if column.fraction else ""
    text = f"{int(hours):02}:{minutes}:{seconds or '00'}{point}"
    _require(bool(text.strip("0:.") or not sign))
    return sign + text


def _document(default: Default, query: LoggedQuery, server: Server) -> str:
    text = _matched(default, ".*", "string")[0]
    _require(arrives_whole(text, "utf8mb4", query))
    if not (printed := text if text in ("null", "[]", "{}") else server.printed(text)):
        raise NotUnderstoodError
    return printed


def _text(column: MySqlColumn, default: Default, query: LoggedQuery) -> str:
    numeric = default.kind == "number" and column.kind in types.TEXTS
    pattern, kind = (r"(0|-?[1-9]\d{0,17})(\.\d{1,18})?", "number") if numeric else (".*", "string")
    text = _matched(default, pattern, kind)[0]
    if column.charset is None or not arrives_whole(text, column.charset, query):
        raise NotUnderstoodError
    if column.kind in types.TEXTS:
        _require(len(text) <= column.length if column.kind in types.SIZED else len(text) <= CAPACITY[column.kind] // 4)
        return text.rstrip(" ") if column.kind == "char" else text
    chosen = [text] if column.kind == "enum" else list(filter(None, text.split(",")))
    if not set(chosen) <= set(column.labels) or len({label.lower() for label in column.labels}) < len(column.labels):
        raise NotUnderstoodError
    return ",".join(label for label in column.labels if label in chosen)
