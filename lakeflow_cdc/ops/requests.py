"""`resnapshot` and `resume`. They record a request, and the jobs act on it."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import open_control
from lakeflow_cdc.control.requests import Kind
from lakeflow_cdc.lake import open_lake
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.model.spark_sql import SparkSource
from lakeflow_cdc.model.standing import Standing
from lakeflow_cdc.model.tables import SourceTable
from lakeflow_cdc.rules.matching import rule_of
from lakeflow_cdc.telemetry.logs import log

_MOST_NAMED = 20


def request(config: PipelineConfig, spark: SparkSource, kind: Kind, names: Sequence[str]) -> None:
    control = open_control(config, open_lake(config, spark).session)
    standings = {
        table: one for table, one in control.standings().items() if config.includes(table) and not one.is_dropped
    }
    requests: list[tuple[Copy, Kind]] = []
    for table in _named(names, standings):
        standing = standings[table]
        held_back = standing.held_back(rule_of(config.rules, table.source, table.name))
        if standing.copy and (kind == "resnapshot" or held_back):
            requests.append((standing.copy, "resnapshot"))
        elif standing.copy and standing.halt and standing.halt.kind == "stop":
            requests.append((standing.copy, "resume"))
        else:
            log.info("%s %s", table, "is tried again by every snapshot" if standing.refused else "is not stopped")
    control.requests.record(requests)


def _named(names: Sequence[str], known: Mapping[SourceTable, Standing]) -> list[SourceTable]:
    """A name that is no table's is tried as a glob."""
    if not names:
        raise ConfigError("No table was named. Give at least one, as `database.table`.")
    found = []
    for name in names:
        exact = [table for table in known if name in (str(table), f"{table.source}:{table}")]
        spelt = {table: f"{table.source}:{table}" if ":" in name else str(table) for table in known}
        if not (matching := exact or [table for table in known if fnmatchcase(spelt[table], name)]):
            listed = ", ".join(map(str, list(known)[:_MOST_NAMED])) or "none yet"
            raise ConfigError(f"The pipeline has no table {name}. Name one as `database.table`. It has: {listed}.")
        found += matching
    return sorted(set(found))
