"""Inspects and readies a Delta table that another tool has loaded."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from lakeflow_cdc.lake.adoption.adopter import Adopter
from lakeflow_cdc.lake.adoption.consent import Consent
from lakeflow_cdc.lake.adoption.foreign import ForeignTable
from lakeflow_cdc.lake.delta import readers, vector_setting
from lakeflow_cdc.lake.delta.direct import DeltaDirectTable
from lakeflow_cdc.lake.delta.table import TIMESTAMP_NTZ, is_plain_name, keeps_exactly
from lakeflow_cdc.model.schema.layout import Layout, Partition
from lakeflow_cdc.model.schema.target import common_type
from lakeflow_cdc.storage.delta.features import MAPPING_MODE, mapping_mode, rule_of_column
from lakeflow_cdc.storage.delta.snapshot import VECTORS_ENABLED

_WIDENING = "delta.enableTypeWidening"
_PROPERTIES: Mapping[Consent, tuple[str, str]] = {
    "deletion-vectors": (VECTORS_ENABLED, "true"),
    "type-widening": (_WIDENING, "true"),
    "column-mapping": (MAPPING_MODE, "name"),
    "timestamp-ntz": (TIMESTAMP_NTZ, "supported"),
}
_LOST: Mapping[Consent, str] = {
    "deletion-vectors": readers.LOST["deletion vectors"],
    "type-widening": "deltalake, Polars and Delta for Spark before 4.0 cannot read it",
    "column-mapping": readers.LOST["column mapping"],
    "timestamp-ntz": "readers that lack the feature timestampNtz, such as Spark before 3.4, cannot read it",
}
_INTEGERS = ("tinyint", "smallint", "int", "bigint")
_NO_LOG = "Its folder has files, but no Delta log. If they are Parquet, run CONVERT TO DELTA on it in Spark."


@dataclass(frozen=True)
class DeltaAdopter(Adopter):
    table: DeltaDirectTable

    def inspect(self, layout: Layout) -> ForeignTable:
        if (opened := self.table.find_log()) and not opened.newest:
            return ForeignTable(obstacles=(_NO_LOG,))
        # Spark hides what Delta keeps in a column's metadata. Where the log is out of reach, a merge reports it.
        logged = opened.snapshot.columns if opened else ()
        ruled = [(column["name"], rule) for column in logged if (rule := rule_of_column(column))]
        required = {column["name"] for column in logged if not column["nullable"]}
        [detail] = self.table.ask(f"DESCRIBE DETAIL {self.table.sql_name}")
        properties = self.table.properties()
        lacking = _lacking(properties, layout)
        return ForeignTable(
            tuple(replace(old, is_required=old.is_required or old.name in required) for old in self.columns()),
            partition_by=tuple(map(Partition, detail.partitionColumns)),
            cluster_by=tuple(detail.asDict().get("clusteringColumns") or ()),
            size=detail.sizeInBytes,
            obstacles=tuple(_obstacles(properties, ruled)),
            lacks={feature: _LOST[feature] for feature in lacking},
            ruled_out=tuple(feature for feature in lacking if _PROPERTIES[feature][0] in layout.properties),
            widens=_widens,
            is_plain_name=is_plain_name,
            partitions_by=keeps_exactly,
        )

    def protocol_properties(self, features: Collection[Consent], layout: Layout) -> Mapping[str, str]:
        return {**layout.properties, **dict(_PROPERTIES[feature] for feature in features)}


def _obstacles(properties: Mapping[str, str], ruled_columns: Collection[tuple[str, str]]) -> Iterator[str]:
    """Yield what would refuse or alter some of the source's rows."""
    for key, value in properties.items():
        if key.lower() == "delta.appendonly" and value.lower() == "true":
            yield f"It takes only appends. Set its property {key} to false."
        elif key.lower().startswith("delta.constraints."):
            yield f"Its constraint {key.split('.', 2)[2]} could refuse a row of the source. Drop the constraint."
    for name, rule in ruled_columns:
        yield f"Its column {name} {rule}, so it cannot take every value of the source. Drop that column."


def _lacking(properties: Mapping[str, str], layout: Layout) -> list[Consent]:
    given = {**properties, **layout.properties}
    lacks: dict[Consent, bool] = {
        "deletion-vectors": vector_setting.can_be_turned_on(properties, layout),
        "type-widening": given.get(_WIDENING, "").lower() != "true",
        "column-mapping": mapping_mode(given) == "none",
        "timestamp-ntz": TIMESTAMP_NTZ not in given,
    }
    return [feature for feature in lacks if lacks[feature]]


def _widens(old: str, new: str) -> bool:
    if old in _INTEGERS and new in _INTEGERS:
        return _INTEGERS.index(old) < _INTEGERS.index(new)
    are_decimals = old.startswith("decimal") and new.startswith("decimal")
    return common_type(old, new) == new if are_decimals else (old, new) == ("float", "double")
