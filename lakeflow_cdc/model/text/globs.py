"""Globs over `database.table`. A glob's dot parts the two, and what stands in backticks is taken as it is."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import takewhile

_TOKEN = re.compile(r"`((?:[^`]|``)+)`|(\[!?+\]?+[^\]]*\]|.)", re.S)
_WILDCARDS = ("*", "?")
# Fewer letters than this are a slip away from almost any name.
_SHORTEST_MISSPELT, _LETTERS_PER_SLIP = 4, 10


def glob_matches(glob: str, database: str, table: str) -> bool:
    """A name that is typed as it is always matches, also if it holds what a glob would give a meaning."""
    whole, readings = f"{database}.{table}", _readings(glob)
    if not readings:
        return fnmatchcase(whole, "".join(_tokens(glob)))
    return glob == whole or any(fnmatchcase(database, left) and fnmatchcase(table, right) for left, right in readings)


def may_match_in(glob: str, database: str) -> bool:
    """Whether some table of that database could match."""
    if readings := _readings(glob):
        return glob.startswith(f"{database}.") or any(fnmatchcase(database, left) for left, _ in readings)
    head = "".join(takewhile(lambda token: token != "*", _tokens(glob)))
    return fnmatchcase(f"{database}.", f"{head}*")


@lru_cache(64)
def spelt_names(globs: tuple[str, ...]) -> tuple[frozenset[str] | None, frozenset[str] | None]:
    """Return all the databases, and all the tables, that the globs can match. None stands for any name."""
    pairs: list[tuple[str | None, str | None]] = []
    for glob in globs:
        pairs += [(_only_match(left), _only_match(right)) for left, right in _readings(glob)] or [(None, None)]
        pairs += [(glob[:at], glob[at + 1 :]) for at, letter in enumerate(glob) if letter == "."]  # typed as it is
    databases, tables = ([pair[part] for pair in pairs] for part in (0, 1))
    return _all_known(databases), _all_known(tables)


def literal_glob(text: str) -> str:
    """For one part of a name. Also `$` is bracketed, which would start a reference in the pipeline file."""
    return "".join(map(_literal, text))


def is_exact(glob: str) -> bool:
    """Whether it is meant for one name. Brackets around one letter may be part of that name."""
    return not any(token in _WILDCARDS or len(token) > len("[x]") for token in _tokens(glob))


def slips(glob: str, name: str) -> int:
    """How many letters must be added, left out, changed or swapped for the glob to match, in any case."""
    tokens, letters = _tokens(glob.lower()), name.lower()
    earlier: Sequence[int] = ()
    row: Sequence[int] = range(len(letters) + 1)
    for index, token in enumerate(tokens):
        costs = [row[0] + (token != "*")]
        for place, letter in enumerate(letters):
            if token == "*":
                costs.append(min(row[place + 1], costs[place]))
                continue
            fits = token in (letter, "?") or (len(token) > 1 and fnmatchcase(letter, token))
            cost = min(row[place] + (not fits), row[place + 1] + 1, costs[place] + 1)
            if index and place and (tokens[index - 1], token) == (letter, letters[place - 1]):
                cost = min(cost, earlier[place - 1] + 1)
            costs.append(cost)
        earlier, row = row, costs
    return row[-1]


def is_close(glob: str, name: str) -> bool:
    """Whether a glob for one name, or for one part of it, looks like a misspelling of that."""
    letters = sum(token not in _WILDCARDS for token in _tokens(glob))
    return slips(glob, name) <= (letters >= _SHORTEST_MISSPELT) + letters // _LETTERS_PER_SLIP


def is_close_to_table(glob: str, database: str, table: str) -> bool:
    if readings := _readings(glob):
        return any(is_close(left, database) and is_close(right, table) for left, right in readings)
    return is_close(glob, f"{database}.{table}")


def _only_match(part: str) -> str | None:
    """Return the one name that a part of a glob matches, or None if it may match several."""
    return "".join(token[len(token) // 2] for token in _tokens(part)) if is_exact(part) else None


def _all_known(names: Sequence[str | None]) -> frozenset[str] | None:
    return None if None in names else frozenset(filter(None, names))


def _literal(letter: str) -> str:
    return f"[{letter}]" if letter in "*?[$.`" else letter


@lru_cache(4096)
def _tokens(glob: str) -> tuple[str, ...]:
    """Each is `*`, or stands for one letter."""
    found: list[str] = []
    for quoted, token in _TOKEN.findall(glob):
        found += map(_literal, quoted.replace("``", "`")) if quoted else ["[[]" if token == "[" else token]
    return tuple(found)


@lru_cache(4096)
def _readings(glob: str) -> tuple[tuple[str, str], ...]:
    """Its globs for the database and for the table. A name may hold dots, so any bare dot may be the one between."""
    tokens = _tokens(glob)
    return tuple(("".join(tokens[:at]), "".join(tokens[at + 1 :])) for at, token in enumerate(tokens) if token == ".")
