"""The product's log. A library user attaches handlers to the `lakeflow_cdc` logger; the command line calls these."""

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
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.model.spark_errors import error_summary
from lakeflow_cdc.model.state.progress import Halt
from lakeflow_cdc.model.state.states import Stopped
from lakeflow_cdc.model.text.printable import Printable, lines, printable

log = logging.getLogger("lakeflow_cdc")
console = Console(stderr=True, highlight=False, markup=False, emoji=False)


def _made_printable(record: logging.LogRecord) -> bool:
    """On the logger, so that it holds for a library user's handlers too."""
    record.msg = printable(record.msg)
    if isinstance(record.args, tuple):
        record.args = tuple(one if isinstance(one, Number) else printable(one) for one in record.args)
    if record.exc_info and record.exc_info[1]:
        record.exc_text = traceback_of(record.exc_info[1])
    return True


log.addFilter(_made_printable)


def traceback_of(error: BaseException) -> Printable:
    """Spark's errors run to pages, and do not tell whose a line break is. So their later lines are set behind a bar."""
    found: list[str] = []
    for part in traceback.format_exception(error):
        first, *rest = part.removesuffix("\n").replace("\n\t", "\n    ").split("\n")
        is_message = bool(first[:1].strip())  # frames are indented
        found += [first, *(f"  | {line}" if is_message else line for line in rest)]
    return lines(*found)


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
    return console.is_terminal and not any(isinstance(one.formatter, _JsonFormatter) for one in log.handlers)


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


def require_none_fatal(kind: type[LakeflowError], problems: list[Problem]) -> None:
    if fatal := [problem for problem in problems if problem.is_fatal]:
        raise kind(lines(*fatal))
    for warning in problems:
        log.warning("%s", warning)


def warn_of_zero_dates(table: object, zero_dates: Mapping[str, int]) -> None:
    for column, count in zero_dates.items():
        log.warning(
            "%s: %d values of column %s are a zero date or an impossible one, and land as NULL", table, count, column
        )


def warn_of_stop(table: object, reason: str) -> None:
    log.warning("%s is stopped. %s", table, reason)


def report_halt(table: object, halt: Halt, obstacle: Stopped | None) -> None:
    """`obstacle` says why the new copy that the halt asks for must wait for a person, if it must."""
    if obstacle or halt.kind == "stop":
        warn_of_stop(table, obstacle.reason if obstacle else halt.reason)
    elif halt.kind == "dropped":
        log.info("%s: %s", table, halt.reason)
    else:
        log.warning("%s needs a new copy. %s", table, halt.reason)
