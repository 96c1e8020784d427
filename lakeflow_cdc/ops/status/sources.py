"""How much of its log each source keeps for the pipeline."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control.retained import RetainedLog, RetainedLogs
from lakeflow_cdc.control.runs import RunLog
from lakeflow_cdc.sources.protocol import ChangeSource
from lakeflow_cdc.sources.retained import ask_retained


@dataclass(frozen=True)
class SourceStatus:
    """A source whose server keeps its log until capture has read it. docs/commands.md explains the fields."""

    source: str
    retained_bytes: int | None
    measured_at: datetime | None
    warning: str | None = None


def source_statuses(
    config: PipelineConfig, sources: Mapping[str, ChangeSource], of_unfollowed: Iterable[str]
) -> tuple[SourceStatus, ...]:
    """Return the status of each source that retains log, and of each such source that has left the pipeline file."""
    records = RetainedLogs.beside(RunLog.of(config))
    asked = [_status(config, name, answer, records.read(name)) for name, answer in ask_retained(sources).items()]
    removed = filter(None, map(records.read, sorted({*of_unfollowed} - config.sources.keys())))
    abandoned = (SourceStatus(last.source, None, None, last.why_abandoned(config)) for last in removed)
    return (*asked, *(status for status in abandoned if status.warning))


def _status(config: PipelineConfig, source: str, answer: int | str, last: RetainedLog | None) -> SourceStatus:
    abandoned = last.why_abandoned(config) if last else None
    if isinstance(answer, int):
        return SourceStatus(source, answer, datetime.now(UTC), abandoned)
    warning = " ".join(filter(None, (f"The source could not be asked. {config.redacted(answer)}", abandoned)))
    if not last or abandoned:
        return SourceStatus(source, None, None, warning)
    return SourceStatus(source, last.bytes, last.seen_at, warning)
