"""Reads the parts of an event one after another."""


class Scanner:
    """A cursor over bytes. It is true while bytes remain."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self._data, self.at = data, at

    def __bool__(self) -> bool:
        return self.at < len(self._data)

    def take(self, size: int) -> bytes:
        if self.at + size > len(self._data):
            raise ValueError("it is cut short")
        self.at += size
        return self._data[self.at - size : self.at]

    def little(self, size: int) -> int:
        """Read a little-endian unsigned integer."""
        return int.from_bytes(self.take(size), "little")

    def number(self) -> int:
        """Read one of MySQL's length-encoded integers."""
        first = self.take(1)[0]
        return first if first < 251 else self.little({252: 2, 253: 3}.get(first, 8))

    def text(self) -> bytes:
        """Read a length, and then that many bytes."""
        return self.take(self.number())

    def numbers(self) -> list[int]:
        """Read length-encoded integers up to the end."""
        return [self.number() for _ in iter(self.__bool__, False)]
