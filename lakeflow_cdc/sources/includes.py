"""Says why an entry of `include` matches no table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

from lakeflow_cdc.model.names import Selection, TableName
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.text.globs import is_close_to_table, slips
from lakeflow_cdc.model.text.regex_globs import globs_for
from lakeflow_cdc.model.text.yaml_text import scalar

_MAX_EXPLAINED, _CANDIDATES, _MAX_VIEWS_NAMED = 20, 20, 5


@dataclass(frozen=True)
class Visible:
    """What an account can see on a server."""

    tables: Sequence[TableName]
    views: Sequence[TableName]
    log: str  # what the server calls its log
    # If the server hides tables from the account: its name, and the statement that would show them.
    hiding: tuple[str, str] | None = None
    partitions: Mapping[TableName, TableName] = field(default_factory=dict)  # those with a name, and their tables
    database: str | None = None  # the source's one database, if a table's name starts with its schema instead


def include_problems(source: str, selection: Selection, visible: Visible) -> Iterator[Problem]:
    """Yield a problem for each entry that matches no table. They are errors if no table at all is included."""
    key, tables = f"`sources.{source}.include`", visible.tables
    has_tables = any(table in selection for table in tables)
    unmatched = [glob for glob in selection.include if not _matching([glob], tables, selection.scratch)]
    if scratch := [str(table) for table in tables if selection.skips_as_scratch(table)]:
        cause = f"Left out, as the scratch tables of gh-ost or pt-online-schema-change: {', '.join(scratch)}."
        yield Problem("warning", cause, f"If one is a table of your own, name it in {key}.")
    for glob in unmatched[:_MAX_EXPLAINED]:
        yield Problem("warning" if has_tables else "error", *_explained(glob, key, visible))
    if rest := unmatched[_MAX_EXPLAINED:]:
        cause = f"{len(rest):,} more entries of {key} match no table."
        yield Problem("warning", cause, "Correct those above to see the next ones.")
    if not (has_tables or unmatched):
        cause = f"Every table that {key} matches is excluded."
        yield Problem("error", cause, f"Correct it, or `sources.{source}.exclude`.")


def _explained(glob: str, key: str, visible: Visible) -> tuple[str, str]:
    """Return the likeliest cause of the miss, and its fix."""
    if views := _matching([glob], visible.views):
        names = ", ".join(map(str, views[:_MAX_VIEWS_NAMED]))
        what = f"{names} is a view" if len(views) == 1 else f"{glob} matches only views, such as {names}"
        fix = f"In {key}, name the tables that the view reads. To have the view in the lake, define it under `views`."
        return f"{what}, and the {visible.log} has no changes for a view.", fix
    if partitions := _matching([glob], list(visible.partitions)):
        root = visible.partitions[partitions[0]]
        cause = f"{partitions[0]} is a partition of {root}, which lands as one table."
        return cause, f"In {key}, write {scalar(root.quoted)} in its place."
    if rewritten := _as_schema_and_table(glob, visible):
        cause = f"Each entry of {key} is a glob over `schema.table`, with no database and no double quotes."
        return cause, f"Write {scalar(rewritten)} in place of {glob}."
    if _matching(globs := globs_for(glob), visible.tables):
        cause = f"{glob} looks like a regular expression or a list with commas, but each entry of {key} is one glob."
        return cause, f"Write {', '.join(map(scalar, globs))} in its place."
    account, grant = visible.hiding or (None, None)
    fact = f"No table that {account} can see matches {glob}." if account else f"No table matches {glob}."
    if nearest := _nearest(glob, visible.tables):
        return f"{fact} The nearest table is {nearest}.", f"Correct {key}."
    return fact, f"Correct {key}. If the table exists: {grant}" if grant else f"Correct {key}."


def _as_schema_and_table(glob: str, visible: Visible) -> str | None:
    """Return a glob that matches, for one that is spelt as in SQL, or that has the database in place of a schema."""
    if visible.database is None:
        return None
    unquoted = glob.replace('"', "")
    rest = unquoted.removeprefix(f"{visible.database}.")
    spellings = [unquoted, rest if "." in rest or rest == "*" else f"*.{rest}"]
    return next((spelling for spelling in spellings if _matching([spelling], visible.tables)), None)


def _matching(globs: Sequence[str], names: Sequence[TableName], scratch: str | None = None) -> list[TableName]:
    selection = Selection(tuple(globs), scratch=scratch)
    return [name for name in names if name in selection]


def _nearest(glob: str, tables: Sequence[TableName]) -> TableName | None:
    """Return the table of which the glob looks like a misspelling, if there is one."""
    by_name = {str(table).lower(): table for table in tables}
    candidates = (by_name[name] for name in get_close_matches(glob.lower(), by_name, _CANDIDATES, cutoff=0))
    close = [table for table in candidates if is_close_to_table(glob, table.database, table.table)]
    return min(close, key=lambda table: slips(glob, str(table)), default=None)
