"""Applies the pipeline file's masks for a subscriber. They also cover what capture sent before it had those masks."""

from collections.abc import Callable, Iterable
from functools import cache, partial

import pyarrow as pa

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.model.rules.masks import Hiding, Mask, least_hidden
from lakeflow_cdc.model.schema.table import RESERVED_PREFIX, Generated
from lakeflow_cdc.rules.masking import Masker
from lakeflow_cdc.rules.routing import masks_of


class SubscriberMasks:
    """The masks of one source. A column gets the least hidden form that it has in any target of its table."""

    def __init__(self, config: PipelineConfig, source: str, decode: Callable[[pa.Table], pa.Table]) -> None:
        self._masks_of, self._masker = cache(partial(masks_of, config, source)), Masker(config.hash_key, decode)

    def has_any(self, table: TableName) -> bool:
        return any(mask != Mask() for mask in self._masks_of(table))

    def among(self, table: TableName, names: Iterable[str], generated: Generated) -> list[str]:
        """Return the hidden columns among `names`."""
        return [name for name, form in self._forms(table, names, generated).items() if form]

    def rows(self, table: TableName, rows: pa.Table, generated: Generated) -> pa.Table:
        forms = self._forms(
            table, (name for name in rows.column_names if not name.startswith(RESERVED_PREFIX)), generated
        )
        return self._masker.hide(rows, forms) if any(forms.values()) else rows

    def _forms(self, table: TableName, names: Iterable[str], generated: Generated) -> dict[str, Hiding | None]:
        masks = [mask.with_generated(generated) for mask in self._masks_of(table)]
        return {name: least_hidden(masks, name) for name in names}
