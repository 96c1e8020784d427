"""Turns the regular expressions of Debezium's `table.include.list`, and of Flink CDC and Canal, into globs."""

import re
from collections.abc import Iterator
from itertools import islice, product

from lakeflow_cdc.model.text.globs import literal_glob

_MAX_GLOBS = 20
_ATOM = re.compile(r"(\\.|\[\^?\]?[^\]]*\]|[^\\()|*+?{])(?:([*+?]|\{[\d,]+\})\??)?", re.S)
_GROUP = re.compile(r"\((?:\?:)?([^()]*)\)(\??)")
_SIGN = re.compile(r"[\\|(^$+{,]|^re:|\..*\.\*|\.\*.*\.")  # what a mere misspelt glob would not hold
_CLASSES = {r"\d": "[0-9]", r"\w": "?", r"\S": "?"}


def globs_for(text: str) -> list[str]:
    """Return the globs that come nearest to a list of regular expressions with commas between them.

    A glob cannot repeat a class of letters, so it may match more. Return no glob if the text does not look like such a
    list, or is beyond this reading.
    """
    if not _SIGN.search(text):
        return []
    expressions = (part.strip() for part in re.split(r",(?![\d,]*\})", text.removeprefix("re:").replace("\\\\", "\\")))
    choices = list(islice((choice for part in expressions for choice in _choices(part)), _MAX_GLOBS + 1))
    globs = [_glob(choice.removeprefix("^").removesuffix("$")) for choice in choices]
    return list(dict.fromkeys(globs)) if all(globs) and len(globs) <= _MAX_GLOBS else []


def _choices(expression: str) -> Iterator[str]:
    """Yield the expression once for each way through its alternatives. Groups within groups stay as they are."""
    parts = _GROUP.split(expression)
    groups = [
        [*inner.split("|"), *[""] * len(optional)] for inner, optional in zip(parts[1::3], parts[2::3], strict=True)
    ]
    for chosen in product(*groups):
        yield from "".join(text + choice for text, choice in zip(parts[::3], (*chosen, ""), strict=True)).split("|")


def _glob(expression: str) -> str:
    """Return the glob for an expression that has no alternatives, or an empty text if there is none."""
    if _ATOM.sub("", expression):
        return ""
    glob = "".join(_repeated(atom, repeat) for atom, repeat in _ATOM.findall(expression))
    if "." not in glob and glob.endswith("*") and glob != "*":  # In `shop.*`, people mean the dot to end the database.
        return f"{glob[:-1]}.*"
    return glob


def _repeated(atom: str, repeat: str) -> str:
    if atom in (".", r"\."):
        return "*" if repeat else "."
    if atom.startswith("["):
        letter = atom.replace("[^", "[!", 1).replace(r"\d", "0-9")
    else:
        letter = _CLASSES.get(atom) or literal_glob(atom[-1])
    if not repeat:
        return letter
    if exactly := re.fullmatch(r"\{(\d\d?)\}", repeat):
        return letter * int(exactly[1])
    return f"{letter}*" if repeat == "+" or re.match(r"\{[1-9]", repeat) else "*"
