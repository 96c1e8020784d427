"""The maintenance job. It changes no row, and may run beside the others."""

import time
from contextlib import ExitStack
from datetime import timedelta
from threading import Event

from lakeflow_cdc.config.schema import PipelineConfig
from lakeflow_cdc.control import open_control
from lakeflow_cdc.lake import open_lake
from lakeflow_cdc.lake.claims import require_own
from lakeflow_cdc.model.chunks import Copy
from lakeflow_cdc.model.errors import LakeflowError
from lakeflow_cdc.model.spark_errors import gist
from lakeflow_cdc.model.spark_sql import SparkSource
from lakeflow_cdc.rules.matching import layout_of
from lakeflow_cdc.telemetry.logs import log

# Without a lock on the table, a younger file may belong to a MERGE that another machine has not committed yet.
_SHORTEST_UNLOCKED_RETAIN = timedelta(days=1)
_LONGEST_REST_SECONDS = 86400


class MaintainJob:
    def __init__(self, config: PipelineConfig, spark: SparkSource) -> None:
        self._config, self._lake = config, open_lake(config, spark)
        self._control = open_control(config, self._lake.session)
        self._left: dict[str, tuple[object, float]] = {}  # by copy: its facts after its last pass, and when that was

    def run(self, stop: Event, beside_apply: bool) -> list[str]:
        """Return what failed. `beside_apply` says that this process runs the pipeline's apply."""
        locks = self._control.locks
        with ExitStack() as stack:
            if not stack.enter_context(locks.job("maintain", stop)):
                return []
            needs_a_turn = self._config.is_delta_on_s3 and not locks.cover_every_job and not beside_apply
            if needs_a_turn and not stack.enter_context(locks.job("apply", stop, wait=False)):
                raise LakeflowError(
                    "An apply is running or has just crashed, and two drivers must not write one Delta table on S3. "
                    "Leave maintenance to its `maintain.every`, or run it to a clean end first."
                )
            failures = self._tables(stop)
            try:
                self._trim(stop, needs_a_turn)
            except Exception as error:
                failures.append(f"The state: {gist(str(error))}")
            return failures

    def _tables(self, stop: Event) -> list[str]:
        failures = []
        for table, known in self._control.standings().items():
            # An unfinished copy has files that are written and not yet committed, and notes that it may need.
            settled = known.applied and not known.is_staged and (not known.halt or known.halt.kind in ("stop", "gone"))
            if known.copy and settled and self._config.includes(table) and not stop.is_set():
                try:
                    self._table(known.copy)
                except Exception as error:  # Spark's, the catalog's or the store's
                    failures.append(f"{table}: {gist(str(error))}")
        return failures

    def _table(self, copy: Copy) -> None:
        target, layout = self._lake.table(copy.table.name), layout_of(self._config.rules, copy.table)
        facts, when = self._left.get(copy.id, (None, 0))
        if not target.exists() or (
            facts and facts == target.facts() and time.monotonic() < when + _LONGEST_REST_SECONDS
        ):
            return
        locks, retain, started = self._control.locks, self._config.maintain.retain, time.monotonic()
        with locks.table(copy.table):
            # DDL may have been followed since the round began.
            if (
                not (latest := self._control.standings().get(copy.table))
                or not latest.copy
                or latest.copy.id != copy.id
            ):
                return
            copy = latest.copy
            require_own(target, copy.id)
            if not target.is_arranged_as(layout):
                raise LakeflowError("Its rules arrange it otherwise than when it was copied. `check` says what to do.")
            target.set_properties(layout.properties)
            target.compact(copy.schema, layout)
            target.expire(layout, retain if locks.cover_every_job else max(retain, _SHORTEST_UNLOCKED_RETAIN))
            self._left[copy.id] = target.facts(), started
        log.info("Maintained %s in %.0f s", copy.table, time.monotonic() - started)

    def _trim(self, stop: Event, has_applys_turn: bool) -> None:
        control = self._control
        with control.locks.job("snapshot", stop, wait=False) as idle:
            if idle:
                control.copies.trim()
        control.applied.trim()
        kept = control.cascades.names()  # listed first, so that a copy which begins now is not taken for an old one
        for copy_id in set(kept) - {known.copy.id for known in control.copies.read().values() if known.copy}:
            (control.cascades / copy_id).remove()
        # A running query trims its own checkpoint, and removes older ones when it starts.
        with control.locks.job("apply", stop, wait=False) as idle:
            if idle or has_applys_turn:
                control.checkpoints.remove()
