"""Results as text. Names and values come from the source, so all of it passes through `printable`."""

import base64
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from rich import filesize
from rich.cells import cell_len

from lakeflow_cdc.model.text.printable import Printable, lines, printable

if TYPE_CHECKING:
    import pyarrow as pa

    from lakeflow_cdc.demo.run import Demo
    from lakeflow_cdc.ops.check.job import Check
    from lakeflow_cdc.ops.erase.results import Erasure
    from lakeflow_cdc.ops.status.jobs import JobStatus
    from lakeflow_cdc.ops.status.tables import Status
    from lakeflow_cdc.ops.verify.results import Verification

_LABELS = {"error": "Error", "table": "Cannot replicate", "warning": "Warning"}
_IS_CURRENT = {True: " (current)", False: " (changed since)", None: ""}


def grid(names: Sequence[str], rows: Iterable[Sequence[object]]) -> Printable:
    """Never cuts a value short. Numbers are set to the right."""
    values = list(rows)
    cells = [[_cell(value) for value in row] for row in (names, *values)]
    widths = [max(cell_len(row[index]) for row in cells) for index in range(len(names))]
    numeric = [any(isinstance(row[index], int | float | Decimal) for row in values) for index in range(len(names))]
    cells.insert(1, ["-" * width for width in widths])

    def padded(text: str, width: int, right: bool) -> str:
        space = " " * (width - cell_len(text))
        return space + text if right else text + space

    return lines(*("  ".join(map(padded, row, widths, numeric)).rstrip() for row in cells))


def _paragraphs(*parts: object) -> Printable:
    return lines(*[line for part in parts for line in ("", part)][1:])


def _cell(value: object) -> str:
    return printable("NULL" if value is None else f"0x{value.hex()}" if isinstance(value, bytes) else _plain(value))


def _plain(value: object) -> str:
    if isinstance(value, datetime | date | time):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


def as_json(value: Any) -> str:
    """A decimal keeps all its digits, which the json module cannot write as a number."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(key)}: {as_json(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_json, value))}]"
    if isinstance(value, Decimal):
        return _plain(value)
    finite = not isinstance(value, float) or math.isfinite(value)
    text = json.dumps(value if finite else str(value), default=_plain, ensure_ascii=False)
    # JSON itself asks only for the first 32 to be escaped.
    return text if text.isprintable() else "".join(one if one.isprintable() else json.dumps(one)[1:-1] for one in text)


def rows(result: "pa.Table", json_wanted: bool) -> str:
    values = list(zip(*(column.to_pylist() for column in result.columns), strict=True))
    if not json_wanted:
        return grid(result.column_names, values)
    names: list[str] = []
    for name in result.column_names:  # a join can give two columns one name
        while name in names:
            name += "_"
        names.append(name)
    return as_json([dict(zip(names, row, strict=True)) for row in values])


def status(found: "Status", json_wanted: bool) -> str:
    if json_wanted:
        return as_json(asdict(found))
    return _paragraphs(*_tables(found), *_jobs(found.jobs))


def _tables(found: "Status") -> list[str]:
    if not found.tables and not found.dropped:
        return ["No table has been copied yet."]
    listed = [
        (
            str(one),
            ", ".join([one.state, *["partial"] * one.partial, *["failing"] * one.failing]),
            f"{one.chunks_done}/{one.chunks}",
            "" if one.lag_seconds is None else f"{one.lag_seconds:.1f} s",
            "" if one.files is None else one.files,
            "" if one.bytes is None else filesize.decimal(one.bytes),
            one.held_up_by or "",
        )
        for one in found.tables
    ]
    reasons = [f"{one}: {text}" for one in found.tables for text in (one.reason, one.warning) if text]
    reasons += [
        f"{one.table}: It is gone from the source. Its last rows are kept in {one.target}." for one in found.dropped
    ]
    shown = 7 if any(one.held_up_by for one in found.tables) else 6
    names = ["table", "state", "chunks", "lag", "files", "size", "held up by"]
    return [grid(names[:shown], (row[:shown] for row in listed)), *reasons]


def _jobs(jobs: "Sequence[JobStatus]") -> list[str]:
    if not any(one.host for one in jobs):
        return ["No job has left a record, so it is unknown whether one is running."] * bool(jobs)
    listed = [
        (
            str(one),
            one.state,
            f"{one.host}, pid {one.pid}" if one.host else "",
            _moment(one.since),
            _moment(one.seen_at),
            f"{one.file_version or ''}{_IS_CURRENT[one.file_is_current]}",
        )
        for one in jobs
    ]
    errors = [f"{one}, at {_moment(one.error_at)}: {one.error}" for one in jobs if one.error]
    warnings = [f"{one}: {one.warning}" for one in jobs if one.warning]
    names = ["job", "state", "where", "since", "last seen", "pipeline file"]
    return [grid(names, listed), *(f"Last error of {error}" for error in dict.fromkeys(errors)), *warnings]


def _moment(moment: datetime | None) -> str:
    return _plain(moment.replace(microsecond=0)) if moment else ""


def outcome(found: "Status") -> str:
    """Of a job, which may have been a trial. That the job is no longer running goes without saying."""
    from lakeflow_cdc.ops.sample import SampleRun

    if not isinstance(found, SampleRun):
        ended = replace(found, tables=tuple(replace(one, held_up_by=None) for one in found.tables))
        return _paragraphs(*_tables(ended))
    listed = [
        (one.table, one.target, one.sampled_rows, one.rows, filesize.decimal(one.bytes), _span(one.seconds))
        for one in found.projections
    ]
    size, seconds = sum(one.bytes for one in found.projections), sum(one.seconds for one in found.projections)
    return _paragraphs(
        grid(["table", "target", "sampled", "rows in all", "size", "time"], listed),
        *(f"{one}: {one.reason}" for one in found.stopped),
        lines(
            f"The full copy would take about {_span(seconds)} after start-up, and {filesize.decimal(size)}.",
            f"The sample is in {found.folder}. Delete it when you have looked.",
        ),
    )


def _span(seconds: float) -> str:
    return str(timedelta(seconds=math.ceil(seconds)))


def check(found: "Check") -> str:
    routes = [(route.source, route.table, route.target, route.location) for route in found.routes]
    parts = [grid(["source", "table", "target", "lands at"], routes)] if routes else []
    parts += [printable(_LABELS[problem.severity], ": ", problem) for problem in found.problems]
    return _paragraphs(*parts, *["Ready to run."] * found.ok)


def erasure(found: "Erasure") -> str:
    said = ["This is a dry run, and nothing is changed."] * found.dry_run
    are = "would be" if found.dry_run else "are"
    for one in found.tables:
        said.append(
            f"{one.target}: deleted rows found: {one.deleted:,}. Rows that {are} erased from its past: {one.rows:,}. "
            f"Its old versions {are} removed."
        )
        if one.detached:
            said.append(f"  Rows of its past that stay, and {are} cleared of their reference: {one.detached:,}.")
        if one.still_in_source:
            said.append(
                f"  Matching rows that the source still has, left with their past: {one.still_in_source:,}. "
                "Delete them there, let the pipeline catch up, and erase again."
            )
        said += [f"  {note}" for note in one.left]
    until = found.kafka_keeps_until
    ending = f"until {until:%Y-%m-%dT%H:%MZ}, or as long after as its log segment stays open" if until else "for ever"
    kept = f"Kafka's retention may keep the changes to these rows {ending}."
    return lines(
        *said,
        *(f"{one}: the rows of its stopped copy {are} removed, and it begins again." for one in found.dropped_copies),
        *found.left,
        "The embedded broker has dropped the changes so far." if found.kafka_is_cleared else kept,
        "Not reached: backups, object versions, subscribers' copies, and the logs of your own Spark or supervisor.",
    )


def verification(found: "Verification", json_wanted: bool) -> str:
    if json_wanted:
        return as_json({"tables": [asdict(one) | {"outcome": one.outcome} for one in found.tables]})
    listed, details = [], []
    for one in found.tables:
        name = one.table if one.table == one.target else f"{one.table} -> {one.target}"
        listed.append((name, one.outcome, one.rows, one.differing, one.in_flight))
        notes = [f"{row.key} is {row.kind}{' in ' * bool(row.columns)}{', '.join(row.columns)}" for row in one.examples]
        details += [f"{name}: {note}" for note in (one.unverified, *notes) if note]
    return lines(grid(["table", "outcome", "rows", "differing", "in flight"], listed), *[""] * bool(details), *details)


def demo(found: "Demo") -> str:
    verdict = "The answers are the same" if found.lake == found.mysql else "THE ANSWERS DIFFER"
    return "\n\n".join(
        [
            found.question,
            f"From the lake:\n{grid(found.columns, found.lake)}",
            f"From MySQL:\n{grid(found.columns, found.mysql)}",
            f"{verdict}, after {found.transactions:,} transactions during the run.",
        ]
    )
