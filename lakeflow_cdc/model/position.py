"""Places in a source's log."""

from dataclasses import dataclass

# Reserved in `_cdc_position` for ordering the logs of successive servers.
EPOCH = "000"
FILE_DIGITS, OFFSET_DIGITS, SEQUENCE_DIGITS = 10, 13, 13
TRANSACTION_LENGTH = len(EPOCH) + FILE_DIGITS + OFFSET_DIGITS + 3  # of the part that a transaction's changes share


@dataclass(frozen=True, order=True)
class Position:
    """A boundary between two transactions. A change lies after it if its transaction starts there or later."""

    file: int
    offset: int

    def __str__(self) -> str:
        return f"{self.file}:{self.offset}"

    @classmethod
    def parse(cls, text: str) -> "Position":
        file, offset = text.split(":")
        return cls(int(file), int(offset))

    @classmethod
    def of_sortable(cls, text: str) -> "Position":
        _, file, offset, *_ = text.split(":")
        return cls(int(file), int(offset))

    @property
    def sortable(self) -> str:
        """The `_cdc_position` of a row copied here, which sorts before every change that lies after."""
        return self.of_change(0)

    def of_change(self, sequence: int) -> str:
        return f"{EPOCH}:{self.file:0{FILE_DIGITS}}:{self.offset:0{OFFSET_DIGITS}}:{sequence:0{SEQUENCE_DIGITS}}"


@dataclass(frozen=True)
class Cursor:
    """Where a reader of the log can resume."""

    position: Position
    # Inside the transaction that starts at `position`, the bytes already delivered. 0 between transactions.
    delivered: int = 0
    # When the file was made, if known. It tells a file from a later one with the same number.
    file_created: int | None = None
    # The XA transactions that are prepared and undecided, each with where its rows are.
    prepared: tuple[tuple[str, Position], ...] = ()
