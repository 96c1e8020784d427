"""Reads a table map: the event that says how the rows that follow it are laid out."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.schema import Column, fingerprint
from lakeflow_cdc.model.tables import TableName
from lakeflow_cdc.sources.mysql import types
from lakeflow_cdc.sources.mysql.binlog.charsets import BINARY, Charset
from lakeflow_cdc.sources.mysql.binlog.decimals import packed_size

# By the binlog's type code: the kind, and how many bytes of the map describe such a column.
_TYPES = {
    1: ("tinyint", 0), 2: ("smallint", 0), 9: ("mediumint", 0), 3: ("int", 0), 8: ("bigint", 0), 13: ("year", 0),
    4: ("float", 1), 5: ("double", 1), 246: ("decimal", 2), 16: ("bit", 2),
    10: ("date", 0), 17: ("timestamp", 1), 18: ("datetime", 1), 19: ("time", 1),
    15: ("varchar", 2), 254: ("char", 2), 252: ("blob", 1), 245: ("json", 1), 255: ("geometry", 1),
}  # fmt: skip
_HIDDEN_IN_CHAR = {247: "enum", 248: "set"}
_WIDTHS = {"tinyint": 1, "smallint": 2, "mediumint": 3, "int": 4, "bigint": 8, "year": 1, "date": 3}
_WIDTHS |= {"float": 4, "double": 8, "timestamp": 4, "datetime": 5, "time": 3}
_HAVE_SIGN = types.INTEGERS | {"year", "float", "double", "decimal"}
_SIGNS, _CHARSETS, _NAMES, _SET_LABELS, _ENUM_LABELS, _KEY, _PREFIX_KEY, _LABEL_CHARSETS = 1, 2, 4, 5, 6, 8, 9, 10


@dataclass(frozen=True)
class Field:
    column: Column
    kind: str
    width: int  # of the value, or of its length where it is `variable`
    variable: bool = False
    unsigned: bool = False
    precision: int = 0  # digits, bits or, for CHAR and BINARY, bytes
    scale: int = 0  # digits after the point
    charset: Charset | None = None
    labels: tuple[bytes, ...] = ()


@dataclass(frozen=True, eq=False)
class Layout:
    table: TableName
    fields: tuple[Field, ...]
    key_names: tuple[str, ...]

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint((field.column for field in self.fields), self.key_names)


class Scanner:
    def __init__(self, data: bytes, at: int = 0) -> None:
        self._data, self.at = data, at

    def __bool__(self) -> bool:
        return self.at < len(self._data)

    def take(self, size: int) -> bytes:
        if self.at + size > len(self._data):
            raise ValueError("it is cut short")
        self.at += size
        return self._data[self.at - size : self.at]

    def number(self) -> int:
        first = self.take(1)[0]
        return first if first < 251 else int.from_bytes(self.take({252: 2, 253: 3}.get(first, 8)), "little")

    def text(self) -> bytes:
        return self.take(self.number())

    def numbers(self) -> list[int]:
        return [self.number() for _ in iter(self.__bool__, False)]


def read_name(body: Scanner) -> TableName:
    database, _, table, _ = body.text(), body.take(1), body.text(), body.take(1)
    return TableName(database.decode(), table.decode())


def read_layout(name: TableName, body: Scanner, charsets: dict[int, Charset]) -> Layout:
    """`body` stands after the name."""
    codes, details = body.text(), Scanner(body.text())
    body.take((len(codes) + 7) // 8)  # which columns allow NULL
    optional = {body.take(1)[0]: body.text() for _ in iter(body.__bool__, False)}
    if _NAMES not in optional:
        raise TableError(
            "Its rows were logged without column names, which is not supported yet. "
            "Run `SET PERSIST binlog_row_metadata = 'FULL'`."
        )
    extras = _Extras(optional, charsets)
    names = Scanner(optional[_NAMES])
    fields = tuple(_field(names.text().decode(), code, details, extras) for code in codes)
    key = Scanner(optional.get(_KEY, b"")).numbers() or Scanner(optional.get(_PREFIX_KEY, b"")).numbers()[::2]
    if not key:
        raise TableError("It has no primary key, and such tables are not supported yet. Add one.")
    return Layout(name, fields, tuple(fields[index].column.name for index in key))


class _Extras:
    """The optional metadata. Each list has an entry for only those columns that it concerns."""

    def __init__(self, optional: dict[int, bytes], charsets: dict[int, Charset]) -> None:
        self.signs = (bool(byte & 0x80 >> bit) for byte in optional.get(_SIGNS, b"") for bit in range(8))
        self.text_charsets = map(charsets.__getitem__, _collations(optional, _CHARSETS))
        self.label_charsets = map(charsets.__getitem__, _collations(optional, _LABEL_CHARSETS))
        self.labels = {"enum": Scanner(optional.get(_ENUM_LABELS, b"")), "set": Scanner(optional.get(_SET_LABELS, b""))}


def _collations(optional: dict[int, bytes], field: int) -> Iterator[int]:
    """Either the commonest one and its exceptions, or, in the next field, all of them."""
    if field in optional:
        common, *pairs = Scanner(optional[field]).numbers()
        exceptions = dict(zip(pairs[::2], pairs[1::2], strict=True))
        return (exceptions.get(index, usual) for index, usual in enumerate(repeat(common)))
    return iter(Scanner(optional.get(field + 1, b"")).numbers())


def _field(name: str, code: int, details: Scanner, extras: _Extras) -> Field:
    if code not in _TYPES:
        raise TableError(f"Column {name} has the binlog type {code}, which is not supported yet. Exclude the table.")
    kind, size = _TYPES[code]
    first, second = details.take(size).ljust(2, b"\0")
    unsigned = kind in _HAVE_SIGN and next(extras.signs)
    if kind == "char" and first in _HIDDEN_IN_CHAR:
        kind = _HIDDEN_IN_CHAR[first]
        listed = extras.labels[kind]
        labels = tuple(listed.text() for _ in range(listed.number()))
        charset = _supported(name, next(extras.label_charsets))
        return Field(Column(name, "string"), kind, second, charset=charset, labels=labels)
    if kind in ("char", "varchar", "blob"):
        # A long CHAR keeps two bits of its length, inverted, in its type byte.
        longest = (~first & 0x30) << 4 | second if kind == "char" else second << 8 | first
        width = first if kind == "blob" else 1 if longest < 256 else 2
        charset = _supported(name, next(extras.text_charsets))
        column = Column(name, "binary" if charset.name == BINARY else "string")
        return Field(column, kind, width, variable=True, precision=longest, charset=charset)
    if kind in ("json", "geometry"):
        return Field(Column(name, types.lake_type(name, kind)), kind, first, variable=True)
    if kind == "decimal":
        precision, scale, width = first, second, packed_size(first, second)
    elif kind == "bit":
        precision, scale, width = second * 8 + first, 0, second + bool(first)
    else:
        precision, scale = 0, first if kind in ("timestamp", "datetime", "time") else 0
        width = _WIDTHS[kind] + (scale + 1) // 2
    column = Column(name, types.lake_type(name, kind, unsigned, precision, scale))
    return Field(column, kind, width, unsigned=unsigned, precision=precision, scale=scale)


def _supported(column: str, charset: Charset) -> Charset:
    if not charset.supported:
        raise types.unsupported_charset(column, charset.name)
    return charset
