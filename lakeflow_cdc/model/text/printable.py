"""Text for people. A name or a value in it can neither start a line nor steer a terminal."""


class Printable(str):
    """Its line breaks are ours. Inside a plain string it loses that mark, and they are escaped with the rest."""

    def __str__(self) -> str:
        return self


def printable(*parts: object) -> Printable:
    """One after another. What cannot be printed is escaped as Python does it, so a second pass changes nothing."""
    return Printable("".join(_escaped(str(part)) for part in parts))


def lines(*parts: object) -> Printable:
    """The only way to a line break in a message."""
    return Printable("\n".join(map(printable, parts)))


def _escaped(text: str) -> str:
    if isinstance(text, Printable) or text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
