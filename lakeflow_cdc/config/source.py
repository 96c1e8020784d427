"""The keys that every type of source has. Each type adds its own in its package under `sources`."""

from collections.abc import Mapping
from typing import ClassVar, Self

from lakeflow_cdc.config.kafka import KafkaConfig
from lakeflow_cdc.config.logins import WithLogin
from lakeflow_cdc.config.rules import Exclusions
from lakeflow_cdc.config.values import Globs
from lakeflow_cdc.model.names import Selection, SourceTable


class SourceConfig(WithLogin):
    # Whether the source opens as a `TableSource`. A feed does not, since it has only changes.
    is_readable: ClassVar[bool] = True
    # A regex for the working tables of online schema change tools, which a glob that ends in `*` leaves out.
    scratch_tables: ClassVar[str | None] = None
    # Keys that this type lacks and users may try, each with what to do in its place.
    refused_keys: ClassVar[Mapping[str, str]] = {}

    type: str
    include: Globs
    exclude: Exclusions = ()

    @property
    def selection(self) -> Selection:
        return Selection(self.include, tuple(exclusion.match for exclusion in self.exclude), self.scratch_tables)

    def includes(self, table: SourceTable) -> bool:
        return table.name in self.selection

    @property
    def starts_with_snapshot(self) -> bool:
        """Whether the first run copies the tables. If not, they begin empty, at the position that `start` names."""
        return self.is_readable

    @property
    def max_readers(self) -> int | None:
        """How many snapshot readers the source allows at one time, if it has a limit."""
        return None

    @property
    def claims(self) -> set[str]:
        """What the source needs for itself on its server, each as a message names it. No other source may have it."""
        return set()

    def in_pipeline(self, pipeline: str, name: str, kafka: KafkaConfig) -> Self:
        """Return the config with the defaults that it takes from its name and its pipeline. May raise ValueError."""
        return self

    def for_sample(self) -> Self:
        """Return the config for `run --sample`, which must use nothing that a real run holds on the server."""
        return self
