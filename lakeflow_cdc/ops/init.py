"""`init`: inspects a server, and writes a commented pipeline file for it."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from pydantic import SecretStr
from rich import filesize

from lakeflow_cdc.model.errors import ConfigError, LakeflowError, SourceError
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.text.globs import literal_glob
from lakeflow_cdc.model.text.printable import lines
from lakeflow_cdc.ops.check.job import check
from lakeflow_cdc.pipeline_file import load
from lakeflow_cdc.sources.protocol import TableSize, TableSource, UntrustedError
from lakeflow_cdc.sources.registry import open_source, url_form_of

_FILE_ENDING = """
sink:
  format: delta  # or iceberg
  path: ./lake

# Without this, a one-node broker is started on this machine.
# kafka:
#   bootstrap_servers: kafka-1:9092,kafka-2:9092

# For a source that must not be slowed.
# snapshot:
#   max_rows_per_second: 50000

# Rules rename and merge tables, hide or hash columns, filter rows and keep history.
# rules:
#   - match: shop.customers
#     columns: {exclude: [card_number]}
#     mode: history
"""


def init(url: str) -> str:
    form = url_form_of(url)
    settings = form.parse(url)
    password = settings.pop("password")  # The loader would take a `${` in it for a reference.
    with TemporaryDirectory() as empty:
        config = load({"version": 1, "name": "init", "sources": {"main": settings}, "sink": {"path": empty}})
        source = open_source("main", config.sources["main"].model_copy(update={"password": SecretStr(password)}))
        assert isinstance(source, TableSource)
        try:
            with source.connect() as session:
                sizes = {name: session.size(name) for name in session.tables()}
        except UntrustedError as error:
            raise SourceError(lines(error, f"For `init`, add this option to the URL: ?{error.url_option}")) from None
        except ConfigError:
            raise
        except LakeflowError as error:
            raise SourceError(
                f"{error} Check the URL, and the password in it or in {form.password_variable}."
            ) from None
        result = check(config, {"main": source}, _no_spark, is_embedded=False, on_cluster=False)
    if not sizes:
        raise SourceError(lines(*result.problems))
    return "\n".join(_lines(settings, form.password_variable, sizes, result.problems)) + "\n" + _FILE_ENDING


def _no_spark() -> NoReturn:
    raise AssertionError("An empty folder can be checked without Spark.")


def _lines(
    settings: Mapping[str, Any],
    password_variable: str,
    sizes: Mapping[TableName, TableSize],
    problems: Sequence[Problem],
) -> Iterator[str]:
    databases = {
        name: [sizes[table] for table in tables] for name, tables in groupby(sizes, lambda table: table.database)
    }
    refusals = [problem for problem in problems if problem.severity == "table"]
    refused = {table: problem for problem in refusals for table in sizes if problem.cause.startswith(f"{table}: ")}
    yield f"# yaml-language-server: $schema={Path(str(files('lakeflow_cdc.config') / 'pipeline.schema.json')).as_uri()}"
    yield f"# Set {password_variable}. Then `check` this file, try it with `run --sample 1000`, and `run` it."
    for problem in (problem for problem in problems if problem not in refused.values()):
        yield from _comment(f"{'Fix first' if problem.is_fatal else 'Warning'}: {problem.cause} Fix: {problem.fix}")
    whole = settings.get("database") or (next(iter(databases)) if len(databases) == 1 else "")
    name = re.sub(r"[^A-Za-z0-9_-]", "", whole).lstrip("_-")
    yield from ("version: 1", f"name: {_scalar(name or settings['type'])}  # names its topics and its state", "")
    yield from ("sources:", "  main:")
    yield from (f"    {key}: {_scalar(settings[key])}" for key in settings if key not in ("tls", "include"))
    yield f"    password: ${{{password_variable}}}"
    if tls := settings.get("tls"):
        yield from ("    tls:", *(f"      {key}: {_scalar(value)}" for key, value in tls.items()))
    else:
        yield "    # tls: {ca: ca.pem}  # without it, a server off loopback needs a certificate from a public authority"
    yield "    include:  # tables that are made later are picked up"
    for database, table_sizes in databases.items():
        rows, size = (
            sum(table.rows for table in table_sizes),
            sum(table.rows * table.row_bytes for table in table_sizes),
        )
        about = (
            f"{len(table_sizes)} table{'s' * (len(table_sizes) > 1)}, about {rows:,} rows and {filesize.decimal(size)}"
        )
        yield f"      - {_scalar(f'{literal_glob(database)}.*')}  # {about}"
    if refused:
        yield "    exclude:"
    for table, problem in refused.items():
        yield from _comment(f"{problem.cause} {problem.fix}", 6)
        yield f"      - {_scalar(f'{literal_glob(table.database)}.{literal_glob(table.table)}')}"


def _scalar(value: object) -> str:
    """Return the value as YAML, in quotes where it needs them."""
    is_bare = re.fullmatch(r"[\w/][\w./*-]*", str(value), re.ASCII) and str(value).lower() != "null"
    return str(value) if is_bare else json.dumps(value)


def _comment(text: str, indent: int = 0) -> list[str]:
    """Return the text as comment lines. Control characters become spaces, so that no name can end a line."""
    start, one_line = " " * indent + "# ", "".join(letter if letter.isprintable() else " " for letter in text)
    return textwrap.wrap(one_line, 120, initial_indent=start, subsequent_indent=start, break_on_hyphens=False)
