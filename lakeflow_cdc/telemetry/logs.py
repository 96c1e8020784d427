"""The product's log.

A library user attaches handlers to the `lakeflow_cdc` logger. The command line calls `log_to_stderr`.
"""

import json
import logging
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from numbers import Number

from rich.console import Console

from lakeflow_cdc.model.errors import ConfigError, LakeflowError, SourceError
from lakeflow_cdc.model.log.segment import FLATTENED
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.spark_errors import error_summary
from lakeflow_cdc.model.state.progress import Halt
from lakeflow_cdc.model.state.states import Stopped
from lakeflow_cdc.model.text.printable import Printable, lines, printable

log = logging.getLogger("lakeflow_cdc")
console = Console(stderr=True, highlight=False, markup=False, emoji=False)


def _make_printable(record: logging.LogRecord) -> bool:
    """Escape a record's control characters. This filters the logger, so it covers a library user's handlers too."""
    record.msg = printable(record.msg)
    if isinstance(record.args, tuple):
        record.args = tuple(arg if isinstance(arg, Number) else printable(arg) for arg in record.args)
    if record.exc_info and record.exc_info[1]:
        record.exc_text = traceback_of(record.exc_info[1])
    return True


log.addFilter(_make_printable)


def traceback_of(error: BaseException) -> Printable:
    """Return an error's traceback, with a bar before each later line of a message.

    Spark's messages run to pages, and a line break in one may come from a value. The bar keeps such a line from
    passing for a line of the log.
    """
    output: list[str] = []
    for part in traceback.format_exception(error):
        first, *rest = part.removesuffix("\n").replace("\n\t", "\n    ").split("\n")
        is_message = bool(first[:1].strip())  # frames are indented
        output += [first, *(f"  | {line}" if is_message else line for line in rest)]
    return lines(*output)


class _ConsoleHandler(logging.Handler):
    """Writes through the console that the progress bar uses, so that the two do not overwrite each other."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        console.print(self.format(record), style="yellow" if warning else None, soft_wrap=True)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        entry = {"time": time, "level": record.levelname, "message": record.getMessage()}
        return json.dumps(entry | ({"traceback": record.exc_text} if record.exc_text else {}))


def shows_bars() -> bool:
    """Return whether progress bars can be drawn, which needs a terminal and a log that is not JSON."""
    return console.is_terminal and not any(isinstance(handler.formatter, _JsonFormatter) for handler in log.handlers)


def log_to_stderr(verbose: bool, as_json: bool = False) -> None:
    handler = logging.StreamHandler(sys.stderr) if as_json else _ConsoleHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter() if as_json else text)
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.DEBUG if verbose else logging.INFO)


@contextmanager
def log_and_continue(name: str) -> Iterator[None]:
    """Log any error but a ConfigError or a SourceError, and continue.

    This is for work that is repeated anyway, and that the live tables can do without meanwhile.
    """
    try:
        yield
    except (ConfigError, SourceError):
        raise
    except Exception as error:
        warn_of_retry(name, error_summary(str(error)))


def warn_of_retry(name: str, cause: str) -> None:
    """Log that some work has failed and will be repeated. Call this while the error is being handled."""
    log.warning("%s failed, and will be tried again: %s", name, cause)
    log.debug("Where it failed:", exc_info=True)


def raise_if_fatal(kind: type[LakeflowError], problems: list[Problem]) -> None:
    """Raise an error of this kind that lists the fatal problems. If none is fatal, log each as a warning."""
    if fatal := [problem for problem in problems if problem.is_fatal]:
        raise kind(lines(*fatal))
    for warning in problems:
        log.warning("%s", warning)


def warn_of_zero_dates(table: object, zero_dates: Mapping[str, int]) -> None:
    """Log how many values of each column do not land as they are."""
    for name, count in zero_dates.items():
        if name.startswith(FLATTENED):
            fate = "are arrays with several dimensions or with bounds of their own, and land flattened"
        else:
            fate = "do not fit its type in the lake, as with a zero date, a year out of range or NaN, and land as NULL"
        log.warning("%s: %d values of column %s %s", table, count, name.removeprefix(FLATTENED), fate)


def warn_of_stop(table: object, reason: str) -> None:
    log.warning("%s is stopped. %s", table, reason)


def report_halt(table: object, halt: Halt, obstacle: Stopped | None) -> None:
    """Log why a table's copy has ended. `obstacle` is given if the new copy must wait for a person."""
    if obstacle or halt.kind == "stop":
        warn_of_stop(table, obstacle.reason if obstacle else halt.reason)
    elif halt.kind == "dropped":
        log.info("%s: %s", table, halt.reason)
    else:
        log.warning("%s needs a new copy. %s", table, halt.reason)
