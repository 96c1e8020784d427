"""The value that the rows already there get in an added column. A default that MySQL would round is not understood."""

import re
import struct
from datetime import date, datetime, timedelta
from decimal import Decimal

from lakeflow_cdc.sources.mysql import types
from lakeflow_cdc.sources.mysql.ddl.columns import UNROUNDED, Default
from lakeflow_cdc.sources.mysql.ddl.context import Query, Server
from lakeflow_cdc.sources.mysql.ddl.texts import arrives_whole
from lakeflow_cdc.sources.mysql.ddl.words import NotUnderstoodError
from lakeflow_cdc.sources.mysql.definition import MySqlColumn

_UTC = "+00:00"


def value_of_old_rows(column: MySqlColumn, default: Default | None, query: Query, server: Server) -> str | None:
    """As an `Origin` holds it."""
    if column.generated_from or column.counts_up:
        raise NotUnderstoodError
    if column.nullable and (default is None or default.kind == "null"):
        return None
    default = default or _implicit(column)
    try:
        if column.kind in types.DATES:
            return _moment(column, default, query, server)
        if column.kind in (*types.INTEGERS, "decimal", *UNROUNDED, "bit", "year"):
            return _number(column, default)
        return _bytes(column, default) if column.kind in types.BINARIES else _text(column, default, query)
    except (ValueError, ArithmeticError):
        raise NotUnderstoodError from None


def _implicit(column: MySqlColumn) -> Default:
    if column.kind in (*types.TEXTS, *types.BINARIES, "set"):
        return Default("string")
    texts = {"enum": "".join(column.labels[:1]), "time": "00:00:00", "json": "null"}
    return Default("string", texts[column.kind]) if column.kind in texts else Default("number", "0")


def _matched(default: Default, pattern: str, *kinds: str) -> re.Match[str]:
    found = re.fullmatch(pattern, default.text, re.ASCII | re.S) if default.kind in kinds else None
    if found is None:
        raise NotUnderstoodError
    return found


def _number(column: MySqlColumn, default: Default) -> str:
    if column.kind == "bit":
        digits = _matched(default, r"\w+", "number", "bits", "hex")[0]
        bits = int(digits, {"bits": 2, "hex": 16}.get(default.kind, 10))
        return str(bool(bits)).lower() if column.precision == 1 else str(bits)
    if column.kind == "year":
        return _matched(default, r"[12]\d{3}" + "|0" * (default.kind == "number"), "number", "string")[0]
    exponent = "([eE][+-]?[0-9]+)?" * (column.kind in UNROUNDED)
    text = _matched(default, r"[+-]?(\d+\.?\d*|\.\d+)" + exponent, "number", "string")[0]
    whole, _, fraction = f"{Decimal(text):f}".lstrip("-").partition(".")
    sign = "-" * (Decimal(text) < 0)
    if column.kind in UNROUNDED:
        rounds = (column.precision, column.scale) != (UNROUNDED[column.kind], 0)
        if (rounds and fraction.strip("0")) or (text.startswith("-") and not sign):
            raise NotUnderstoodError
        return repr(struct.unpack("f", struct.pack("f", float(text)))[0] if column.kind == "float" else float(text))
    if len(fraction.rstrip("0")) > column.scale:
        raise NotUnderstoodError
    point = "." + fraction[: column.scale].ljust(column.scale, "0") if column.scale else ""
    return (sign + whole + point).zfill(column.landed.zero_fill)


def _moment(column: MySqlColumn, default: Default, query: Query, server: Server) -> str | None:
    if default.kind == "now" and column.kind != "date":
        if (column.fraction and query.micros is None) or int(default.text or 0) != column.fraction:
            raise NotUnderstoodError
        micros = (query.micros or 0) // 10 ** (6 - column.fraction) * 10 ** (6 - column.fraction)
        now = datetime(1970, 1, 1) + timedelta(seconds=query.seconds, microseconds=micros)
        return (now if column.kind == "timestamp" else _converted(now, _UTC, query.time_zone, server)).isoformat(" ")
    if default.kind in ("number", "string") and re.fullmatch(r"0|0000-00-00( 00:00:00(\.0*)?)?", default.text):
        return None
    if column.kind == "date":
        return date.fromisoformat(_matched(default, r"\d{4}-\d\d-\d\d", "string")[0]).isoformat()
    clock = rf"( \d\d:\d\d:\d\d(\.\d{{0,{column.fraction}}}0*)?)?"
    moment = datetime.fromisoformat(_matched(default, r"\d{4}-\d\d-\d\d" + clock, "string")[0])
    return (_converted(moment, query.time_zone, _UTC, server) if column.kind == "timestamp" else moment).isoformat(" ")


def _converted(moment: datetime, source: str | None, target: str | None, server: Server) -> datetime:
    if source and target and (converted := server.convert(moment, source, target)):
        return converted
    raise NotUnderstoodError


def _bytes(column: MySqlColumn, default: Default) -> str:
    text = _matched(default, r"[\x00-\x7f]*", "string", "hex")[0]
    value = bytes.fromhex(text) if default.kind == "hex" else text.encode()
    return value.ljust(column.length if column.kind == "binary" else 0, b"\0").hex()


def _text(column: MySqlColumn, default: Default, query: Query) -> str:
    if column.kind == "time":
        found = _matched(default, rf"(\d\d:\d\d:\d\d)(?:\.(\d{{0,{column.fraction}}})0*)?", "string")
        return found[1] + ("." + (found[2] or "").ljust(column.fraction, "0") if column.fraction else "")
    if column.kind == "json":
        return _matched(default, r"null|\[\]|\{\}", "string")[0]
    numeric = default.kind == "number" and column.kind in types.TEXTS
    text = _matched(default, r"0|-?[1-9]\d{0,17}" if numeric else ".*", "number" if numeric else "string")[0]
    if column.charset is None or not arrives_whole(text, column.charset, query):
        raise NotUnderstoodError
    if column.kind in types.TEXTS:
        if column.kind in types.SIZED and len(text) > column.length:
            raise NotUnderstoodError
        return text.rstrip(" ") if column.kind == "char" else text
    chosen = [text] if column.kind == "enum" else list(filter(None, text.split(",")))
    if not set(chosen) <= set(column.labels) or len({label.lower() for label in column.labels}) < len(column.labels):
        raise NotUnderstoodError
    return ",".join(label for label in column.labels if label in chosen)
