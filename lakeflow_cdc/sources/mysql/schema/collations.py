"""Asks the server which texts a collation treats as equal. No library has the rules of every server version."""

import re
from collections.abc import Sequence
from itertools import compress

from lakeflow_cdc.model.errors import TableError
from lakeflow_cdc.model.log.cascades import Comparison
from lakeflow_cdc.sources.mysql.client.connection import Connection

_TEXTS_PER_QUERY = 500
_WEIGHT = "HEX(WEIGHT_STRING({}))"


def comparison_of(collation: str | None) -> Comparison:
    """Return how the collation compares texts, as far as its name shows."""
    if collation is None or collation == "binary":
        return Comparison(collation="binary")
    words = set(collation.split("_"))
    ignores_case = "ci" in words and not words & {"turkish", "tr"}  # Turkish has an I without a dot
    return Comparison(not words & {"0900", "nopad"}, ignores_case, bool(words & {"ci", "ai"}), collation)


def sort_keys(connection: Connection, collation: str, texts: Sequence[str]) -> list[str]:
    """Return each text's weight string. Texts that are equal in the collation share a weight string."""
    if not re.fullmatch(r"\w+", collation, re.ASCII):
        raise TableError(f"{collation} is not the name of a collation.")
    # Two kinds of collation weigh more than they compare: MariaDB's `ai_cs` weighs the case of an accent, and Thai
    # weighs what follows NUL.
    collation = collation.replace("_ai_cs", "_ai_ci")
    texts = [text.partition("\0")[0] for text in texts] if collation.startswith("tis620") else texts
    # A weight string keeps the padding that a comparison ignores, and other characters can weigh the same as a space.
    letters = sorted(set().union(*texts))
    blanks = list(compress(letters, map(int, _evaluate(connection, collation, "{} = ''", letters))))
    nothing, *weights = _evaluate(connection, collation, _WEIGHT, ["", *blanks])
    weightless = "".join(blank for blank, weight in zip(blanks, weights, strict=True) if weight == nothing)
    return _evaluate(connection, collation, _WEIGHT, [_unpadded(text, "".join(blanks), weightless) for text in texts])


def _unpadded(text: str, blanks: str, weightless: str) -> str:
    """Strip the padding. A mark that weighs nothing alone stays with its letter, as the two may form a new letter."""
    padding = text[len(text.rstrip(blanks)) :].lstrip(weightless)
    return text.removesuffix(padding)


def _evaluate(connection: Connection, collation: str, expression: str, texts: Sequence[str]) -> list[str]:
    """Have the server evaluate the expression for each text, in the collation."""
    charset, results = collation.partition("_")[0], list[str]()
    for start in range(0, len(texts), _TEXTS_PER_QUERY):
        hex_texts = (text.encode().hex() for text in texts[start : start + _TEXTS_PER_QUERY])
        values = (f"CONVERT(_utf8mb4 X'{text}' USING {charset}) COLLATE {collation}" for text in hex_texts)
        results += connection.query(f"SELECT {', '.join(map(expression.format, values))}")[0]
    return results
