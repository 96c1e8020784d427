"""Applies the differences that MySQL logs in place of a JSON document under binlog_row_value_options=PARTIAL_JSON."""

import re
from json import loads
from json.encoder import encode_basestring
from typing import Any

from lakeflow_cdc.sources.mysql.binlog.scanner import Scanner
from lakeflow_cdc.sources.mysql.binlog.values import json

_REPLACE, _INSERT, _REMOVE = 0, 1, 2
_LEG = re.compile(r'\.("(?:[^"\\]|\\.)*"|[^.\["]+)|\[(last)?-?(\d*)\]', re.S)


class _Printed(str):
    """A number, with the digits that the server prints."""


def apply(document: bytes, differences: bytes) -> bytes:
    """Return the document with the differences applied, in a form that `json.to_text` accepts."""
    holder, diffs = [_parse(document)], Scanner(differences)
    while diffs:
        operation, path = diffs.take(1)[0], diffs.text().decode()
        parent, slot = _find(holder, path)
        if operation == _REMOVE:
            del parent[slot]
        elif operation == _INSERT and isinstance(parent, list):
            parent.insert(slot, _parse(diffs.text()))
        elif operation == _INSERT or (operation == _REPLACE and (isinstance(parent, list) or slot in parent)):
            parent[slot] = _parse(diffs.text())
        else:
            raise ValueError("it changes what is not there")
    return json.of_text(_print(holder[0]))


def _parse(document: bytes) -> Any:
    return loads(json.to_text(document), parse_int=_Printed, parse_float=_Printed)


def _find(holder: list[Any], path: str) -> tuple[Any, Any]:
    """Return the container of the value that the path names, and the value's key or index in it."""
    legs = list(_LEG.finditer(path))
    if path != "$" + "".join(leg[0] for leg in legs):
        raise ValueError("its path is not understood")
    parent: Any = holder
    slot: Any = 0
    for key, from_end, number in (leg.groups() for leg in legs):
        value = parent[slot]
        if key is not None and isinstance(value, dict):
            parent, slot = value, loads(key, strict=False) if key[0] == '"' else key
        elif key is None and isinstance(value, list):
            parent, slot = value, max(len(value) - 1 - int(number or 0), 0) if from_end else int(number)
        elif key is not None or int(number or 0):  # any other value counts as its own first and last element
            raise ValueError("its path leads nowhere")
    return parent, slot


def _print(value: Any) -> str:
    if isinstance(value, dict):  # the server sorts keys by their length, and then by their bytes
        keys = sorted(value, key=lambda key: (len(key.encode()), key.encode()))
        return "{" + ", ".join(f"{encode_basestring(key)}: {_print(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_print, value))}]"
    if isinstance(value, str):
        return value if isinstance(value, _Printed) else encode_basestring(value)
    return {None: "null", True: "true", False: "false"}[value]
