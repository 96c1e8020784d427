"""Positions in a source's log."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import JsonValue, SerializerFunctionWrapHandler, model_serializer, model_validator

from lakeflow_cdc.model.stored import stored, stored_names

EPOCH_DIGITS, MAJOR_DIGITS, MINOR_DIGITS, SEQUENCE_DIGITS = 3, 10, 13, 13
TRANSACTION_LENGTH = EPOCH_DIGITS + MAJOR_DIGITS + MINOR_DIGITS + 3  # of the part that a transaction's changes share
# A minor number may have 48 bits, as in SQL Server's LSN. One that is too long in decimal is written in hexadecimal
# after a letter, which has the same length and sorts after every digit.
DECIMAL_MINORS, MINOR_BITS, _HEXADECIMAL = 10**MINOR_DIGITS, 48, "x"
# Each epoch has its major numbers after those of the one before, so that all positions of a source compare.
MAJORS_PER_EPOCH: int = 10**MAJOR_DIGITS


@stored("number server timeline host")
@dataclass(frozen=True)
class Epoch:
    """A period in which a source is one log of one server. A failover, a restore or a reset begins the next epoch."""

    number: int
    server: str
    timeline: str  # the same as in the epoch before, if this one goes on exactly where that ended
    host: str | None = field(default=None, compare=False)  # where the server was last found

    @classmethod
    def first(cls, server: str) -> "Epoch":
        return cls(0, server, server)


@stored(major="file", minor="offset")
@dataclass(frozen=True, order=True)
class Position:
    """A boundary between two transactions. A change lies after it if its transaction starts there or later.

    Each source maps its own coordinates to two numbers that rise in commit order, such as a file and an offset.
    There is room for 32 bits in the first and 48 in the second.
    """

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}:{self.minor}"

    @classmethod
    def parse(cls, text: str) -> "Position":
        major, minor = text.split(":")
        return cls(int(major), int(minor))

    @classmethod
    def of_sortable(cls, text: str) -> "Position":
        epoch, major, minor, *_ = text.split(":")
        return cls(int(epoch + major), int(minor) if minor.isdigit() else _large_minor(minor))

    @property
    def epoch(self) -> int:
        return self.major // MAJORS_PER_EPOCH

    @property
    def sortable(self) -> str:
        """The `_cdc_position` of a row that was copied at this position. It sorts before every later change."""
        return self.of_change(0)

    def of_change(self, sequence: int) -> str:
        """Return the `_cdc_position` of the change with that number in the transaction that starts here."""
        major = f"{self.epoch:0{EPOCH_DIGITS}}:{self.major % MAJORS_PER_EPOCH:0{MAJOR_DIGITS}}"
        return f"{major}:{sortable_minor(self.minor)}:{sequence:0{SEQUENCE_DIGITS}}"


def sortable_minor(minor: int) -> str:
    """Return a minor number as `_cdc_position` has it."""
    if minor < DECIMAL_MINORS:
        return f"{minor:0{MINOR_DIGITS}}"
    assert minor <= 1 << MINOR_BITS, "a longer number would not sort as text"
    # The boundary just after the last minor number gets the next letter.
    return f"{chr(ord(_HEXADECIMAL) + (minor >> MINOR_BITS))}{minor % (1 << MINOR_BITS):0{MINOR_DIGITS - 1}x}"


def _large_minor(text: str) -> int:
    return ord(text[0]) - ord(_HEXADECIMAL) << MINOR_BITS | int(text[1:], 16)


# What a source needs to resume, besides the position. Only that source reads it.
SourceState = Mapping[str, JsonValue]


class StoresSourceState:
    """A base for a stored class with a `state`, whose keys are stored flat, beside the class's other fields."""

    @model_validator(mode="before")
    @classmethod
    def _read_state(cls, stored_form: Any) -> Any:
        if not isinstance(stored_form, dict) or "state" in stored_form:
            return stored_form
        names = set(stored_names(cls).values())
        state = {key: value for key, value in stored_form.items() if key not in names and value not in (None, [])}
        return {key: value for key, value in stored_form.items() if key in names} | {"state": state}

    @model_serializer(mode="wrap")
    def _write_state(self, serialize: SerializerFunctionWrapHandler) -> Any:
        fields = serialize(self)
        state = fields.pop("state")
        return fields | state


@stored("position delivered state")
@dataclass(frozen=True)
class Cursor(StoresSourceState):
    """Where a reader of the log can resume."""

    position: Position
    # Inside the transaction that starts at `position`, how much has been delivered, which for MySQL is in bytes.
    # It is 0 between transactions.
    delivered: int = 0
    state: SourceState = field(default_factory=dict, hash=False)
