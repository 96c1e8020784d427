"""Asks the server which texts a collation takes for equal. No library has the same rules as each of its versions."""

import re
from collections.abc import Sequence
from itertools import compress

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.cascades import Comparison
from lakeflow_cdc.sources.mysql.client.connection import Connection

_TEXTS_PER_QUERY = 500
_WEIGHT = "HEX(WEIGHT_STRING({}))"


def comparison_of(collation: str | None) -> Comparison:
    if collation is None or collation == "binary":
        return Comparison(collation="binary")
    words = set(collation.split("_"))
    plain = "ci" in words and not words & {"turkish", "tr"}  # Turkish has an I without a dot
    return Comparison(not words & {"0900", "nopad"}, plain, bool(words & {"ci", "ai"}), collation)


def sort_keys(connection: Connection, collation: str, texts: Sequence[str]) -> list[str]:
    if not re.fullmatch(r"\w+", collation, re.ASCII):
        raise TableError(f"{collation} is not the name of a collation.")
    # Two kinds weigh more than they compare. MariaDB's `ai_cs` weighs the case of an accent, and Thai what follows NUL.
    collation = collation.replace("_ai_cs", "_ai_ci")
    texts = [text.partition("\0")[0] for text in texts] if collation.startswith("tis620") else texts
    # A weight string keeps the padding that a comparison passes over, and more than the space can weigh as one.
    letters = sorted(set().union(*texts))
    blanks = list(compress(letters, map(int, _each(connection, collation, "{} = ''", letters))))
    nothing, *weights = _each(connection, collation, _WEIGHT, ["", *blanks])
    weightless = "".join(blank for blank, weight in zip(blanks, weights, strict=True) if weight == nothing)
    return _each(connection, collation, _WEIGHT, [_unpadded(text, "".join(blanks), weightless) for text in texts])


def _unpadded(text: str, blanks: str, weightless: str) -> str:
    """A mark that weighs nothing alone stays with its letter, since the two may make another."""
    padding = text[len(text.rstrip(blanks)) :].lstrip(weightless)
    return text.removesuffix(padding)


def _each(connection: Connection, collation: str, expression: str, texts: Sequence[str]) -> list[str]:
    charset, found = collation.partition("_")[0], list[str]()
    for start in range(0, len(texts), _TEXTS_PER_QUERY):
        some = (text.encode().hex() for text in texts[start : start + _TEXTS_PER_QUERY])
        values = (f"CONVERT(_utf8mb4 X'{text}' USING {charset}) COLLATE {collation}" for text in some)
        found += connection.query(f"SELECT {', '.join(map(expression.format, values))}")[0]
    return found
