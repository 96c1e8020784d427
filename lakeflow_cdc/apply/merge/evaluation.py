"""Applies `where` and `derive` inside a write, and finds the row if one of them makes the write fail."""

from types import TracebackType
from typing import Self

from pyspark.sql import DataFrame

from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.state.copy import Copy
from lakeflow_cdc.rules.expressions import require_evaluable, transformed


class Evaluation:
    """A context around one write. If the write fails, it looks for a row on which an expression fails."""

    def __init__(self) -> None:
        self._inputs: list[tuple[DataFrame, Copy]] = []

    def of(self, rows: DataFrame, copy: Copy) -> DataFrame:
        """Return the rows with the copy's `where` and `derive` applied.

        An update is two images, and each is filtered alone. So a row that stops matching is deleted, and a row that
        starts matching is inserted.
        """
        if copy.rule.expressions:
            self._inputs.append((rows, copy))
        return transformed(rows, copy.spec)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, LakeflowError):
            for rows, copy in self._inputs:
                require_evaluable(rows, copy.spec, copy.schema.key_names)
