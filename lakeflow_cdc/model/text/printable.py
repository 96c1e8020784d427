"""Escapes text for people, so that a name or a value in it can neither start a line nor control a terminal."""


class Printable(str):
    """Text whose line breaks are intended. Once it is put into an ordinary string, they are escaped like any other."""

    def __str__(self) -> str:
        return self


def printable(*parts: object) -> Printable:
    """Join the parts, and escape unprintable characters as Python does. A second pass changes nothing."""
    return Printable("".join(_escaped(str(part)) for part in parts))


def lines(*parts: object) -> Printable:
    """Join the parts as lines. This is the only way to put a line break into a message."""
    return Printable("\n".join(map(printable, parts)))


def _escaped(text: str) -> str:
    if isinstance(text, Printable) or text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
