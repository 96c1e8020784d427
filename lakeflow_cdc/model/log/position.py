"""Places in a source's log."""

from dataclasses import dataclass, field

from lakeflow_cdc.model.stored import stored

EPOCH_DIGITS, MAJOR_DIGITS, MINOR_DIGITS, SEQUENCE_DIGITS = 3, 10, 13, 13
TRANSACTION_LENGTH = EPOCH_DIGITS + MAJOR_DIGITS + MINOR_DIGITS + 3  # of the part that a transaction's changes share
# Each epoch numbers its files after those of the one before, so that all positions of a source compare.
MAJORS_PER_EPOCH: int = 10**MAJOR_DIGITS


@stored("number server timeline host")
@dataclass(frozen=True)
class Epoch:
    """The time for which a source is one log of one server. A failover, a restore or a reset begins the next."""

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
    """A boundary between two transactions. A change lies after it if its transaction starts there or later."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}:{self.minor}"

    @classmethod
    def parse(cls, text: str) -> "Position":
        file, offset = text.split(":")
        return cls(int(file), int(offset))

    @classmethod
    def of_sortable(cls, text: str) -> "Position":
        epoch, file, offset, *_ = text.split(":")
        return cls(int(epoch + file), int(offset))

    @property
    def epoch(self) -> int:
        return self.major // MAJORS_PER_EPOCH

    @property
    def sortable(self) -> str:
        """The `_cdc_position` of a row copied here, which sorts before every change that lies after."""
        return self.of_change(0)

    def of_change(self, sequence: int) -> str:
        file = f"{self.epoch:0{EPOCH_DIGITS}}:{self.major % MAJORS_PER_EPOCH:0{MAJOR_DIGITS}}"
        return f"{file}:{self.minor:0{MINOR_DIGITS}}:{sequence:0{SEQUENCE_DIGITS}}"


@stored("position delivered file_created prepared last executed")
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
    # Where the last transaction before `position` in its file starts, and a checksum of that start. With
    # `file_created`, it tells this log from one that a restore has written again.
    last: tuple[int, int] | None = None
    # The transactions before `position`, by ids that other servers know too. None if they are not known.
    executed: str | None = None
