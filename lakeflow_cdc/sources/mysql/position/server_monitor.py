"""Watches, beside capture, whether the server that it reads is still where the changes are."""

import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from datetime import datetime, timedelta
from threading import Thread

from lakeflow_cdc.model.errors import LakeflowError, TransientError
from lakeflow_cdc.model.log.position import Epoch, Position
from lakeflow_cdc.model.problems import Problem
from lakeflow_cdc.sources.mysql.binlog import event_types, gtids
from lakeflow_cdc.sources.mysql.binlog.log_search import History
from lakeflow_cdc.sources.mysql.client.connection import Connection, connect
from lakeflow_cdc.sources.mysql.config.keys import MySqlConfig
from lakeflow_cdc.sources.mysql.position import binlog_files
from lakeflow_cdc.sources.mysql.position.failover import Survey, survey
from lakeflow_cdc.sources.mysql.position.freshness import UNKNOWN, Commits, Freshness, stall
from lakeflow_cdc.sources.mysql.position.replication import role_of
from lakeflow_cdc.telemetry.logs import log

IDLE_LOOK_SECONDS, _BUSY_LOOK_SECONDS = 0.25, 2.0
SURVEY_SECONDS = 5.0  # each costs a login at every host

Opening = tuple[int, int, bytes]  # the event that opens a transaction


class ServerMonitor:
    def __init__(self, config: MySqlConfig, read: Connection, start: Position, surveys: bool) -> None:
        """`read` is the connection that the binlog is read from. `surveys` says whether to look at the other hosts."""
        self._epoch = replace(read.epoch or Epoch.first(read.server), host=read.address)
        self._config, self._start, self._history = config, start, History.of(config, read)
        self._freshness = Freshness(failed_over=self._epoch.number > 0)
        self._openings: dict[int, Opening] = {}  # as `Commits` is
        self._has_searched, self._reached = False, start
        self._survey: Future[Survey] | None = None
        self._survey_at = time.monotonic() + SURVEY_SECONDS if surveys else float("inf")
        self._surveys, self._refusals = 0, Counter[str]()  # by address
        self._rival: str | None = None
        self._said: Problem | None = None
        self._connection = connect(config, self._epoch)
        self._look()

    def close(self) -> None:
        self._connection.close()

    def far_enough(self, end: Position) -> Position:
        """A replica's heartbeats count only for a reader that goes on to where they were seen."""
        return end if self._role.is_primary else max(end, self._end)

    def is_ahead_of(self, position: Position) -> bool:
        """Whether the log was already longer at the last look."""
        return position < self._end

    def commit(self, server_id: int, opening: Opening) -> None:
        self._openings.pop(server_id, None)
        self._openings[server_id] = opening

    def through(self, position: Position) -> datetime | None:
        """For a reader that has all before that position. Raises TransientError once capture must move on."""
        is_idle, self._reached = position == self._reached and position >= self._end, position
        self._mind_the_others(is_idle)
        if time.monotonic() >= self._looked_at + (IDLE_LOOK_SECONDS if is_idle else _BUSY_LOOK_SECONDS):
            self._look()
        if self._freshness.awaits(position) and self._lacks_commits():
            self._search()
        through = self._freshness.through(position, self._commits())
        self._warn()
        if through == UNKNOWN and self._role.is_primary:
            return None  # it soon is known
        # A session can give its commits any time.
        return min(through, self._role.time + timedelta(seconds=time.monotonic() - self._looked_at))

    def _look(self) -> None:
        self._looked_at = time.monotonic()
        self._role, self._end = role_of(self._connection), binlog_files.log_status(self._connection).position
        self._freshness.observe(self._role, self._end, bool(self._rival))

    def _commits(self) -> Commits:
        micros = {server: gtids.first_commit_micros(*opening) for server, opening in self._openings.items()}
        return {server: UNKNOWN + timedelta(microseconds=count) for server, count in micros.items()}

    def _lacks_commits(self) -> bool:
        sources = len(self._openings.keys() - {self._role.server_id})
        is_enough = bool(self._openings) and sources >= len(self._role.channels)
        return not (self._role.is_primary or self._has_searched or is_enough)

    def _search(self) -> None:
        """For the last transactions before the start, in its file and if need be in the one before."""
        for first in (Position(self._start.major - back, binlog_files.FIRST_OFFSET) for back in (0, 1)):
            if self._lacks_commits() and self._history.has(first):
                end = min(self._start, Position(first.major + 1, 0))
                later, self._openings = self._openings, {}
                with self._history.events(first) as events:
                    for event in (event for event in events if event[0] in event_types.GTIDS):
                        if Position(events.file, events.began) >= end:
                            break
                        self.commit(events.server_id, event)
                for server_id, opening in later.items():
                    self.commit(server_id, opening)
        self._has_searched = True

    def _mind_the_others(self, is_idle: bool) -> None:
        """On a thread, since a host that is down takes seconds to fail."""
        if self._survey and self._survey.done():
            found, self._survey = self._survey.result(), None
            self._rival, self._survey_at = found.rival, time.monotonic() + SURVEY_SECONDS
            if found.departure:
                raise TransientError(found.departure)
        elif not self._survey and is_idle and time.monotonic() >= self._survey_at:
            self._survey = Future()
            Thread(target=self._run_survey, args=[self._survey], daemon=True).start()

    def _run_survey(self, outcome: Future[Survey]) -> None:
        try:
            outcome.set_result(self._survey_hosts())
        except LakeflowError:  # the connection at hand tells whether the server is away
            outcome.set_result(Survey(rival=self._rival))
        except Exception as error:
            outcome.set_exception(error)

    def _survey_hosts(self) -> Survey:
        """MySQL blocks a client after many failed handshakes, so a host that refuses is asked ever more rarely."""
        self._surveys += 1
        pairs = zip(self._config.host, self._config.addresses, strict=True)
        due = tuple(host for host, (name, port) in pairs if self._surveys % 2 ** self._refusals[f"{name}:{port}"] == 0)
        refusing: set[str] = set()
        try:
            return survey(self._config.model_copy(update={"host": due}), self._epoch, refusing) if due else Survey()
        finally:
            self._refusals.update(refusing)

    def _warn(self) -> None:
        address, role = self._connection.address, self._role
        problem = None if self._freshness.acts_as_primary(role, self._commits()) else stall(role, address)
        if self._rival:
            cause = f"MySQL at {self._rival} takes writes, and has some that {address} lacks, so the lag grows."
            problem = Problem("warning", cause, "Leave only the right one under `host`, or make the other read-only.")
        if problem and problem != self._said:
            log.warning("%s %s", problem.cause, problem.fix)
        self._said = problem
