"""The replication connection, which receives the slot's messages and answers the server.

The server ends a connection that stops answering, so a thread answers while the caller is busy. A fast shutdown waits
until an answer's flush position, or its write position if that is 0, equals the position that the server has sent.
What capture confirms always stays short of that, so every other answer has a write position alone.
"""

import os
import select
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np

from lakeflow_cdc.model.errors import LakeflowError, TransientError
from lakeflow_cdc.model.log.position import Epoch
from lakeflow_cdc.sources.postgres.client.connection import Connection, connect, driver, literal, quote, sqlstate_of
from lakeflow_cdc.sources.postgres.config.keys import PostgresConfig
from lakeflow_cdc.sources.postgres.position.lsn import printed
from lakeflow_cdc.sources.postgres.stream.messages import MICROS_BEFORE_2000, Block
from lakeflow_cdc.waiting import wait_until

if TYPE_CHECKING:
    from psycopg.pq.abc import PGresult

BLOCK_BYTES = 1 << 20
STATUS_SECONDS = 1.0
IN_USE_SECONDS = 5.0  # for a process that has the slot to end
QUIET_SECONDS = 3.0  # once nothing has been read for so long, another connection asks after the server
SILENCE_SECONDS = 30.0
CLOSE_SECONDS = 10.0
_PAUSE_SECONDS = 0.003  # the server sends each message by itself, and to wake up for each would cost more than its work
_STATUS = struct.Struct(">cQQQq?")  # written, flushed, applied, the time, and whether the server is to reply
_IN_USE, _NOT_USABLE = "55006", "55000"
_LOST = ("42704", _NOT_USABLE, "58P01")  # no such slot or publication, an invalidated slot, WAL that has been removed
_SESSION = "SELECT pg_backend_pid(), setting::float8 / 1000 FROM pg_settings WHERE name = 'wal_sender_timeout'"
# The server is to send texts as it stores them. If it converted them, one that it cannot would end the stream for good.
_SETTINGS = """
SELECT set_config('client_min_messages', 'warning', false),
  CASE WHEN getdatabaseencoding() <> 'UTF8' THEN set_config('client_encoding', 'SQL_ASCII', false) END
"""
_IS_BUSY = "SELECT wait_event_type IS DISTINCT FROM 'Client' FROM pg_stat_activity WHERE pid = $1"
_HOLDERS = "SELECT active_pid FROM pg_replication_slots WHERE slot_name = $1"


class ReplicationStream:
    """The slot's stream, from the first commit at or after `lsn`. One thread receives, and any may confirm."""

    def __init__(self, config: PostgresConfig, epoch: Epoch | None, lsn: int) -> None:
        self._config, self._epoch = config, epoch
        self._lock, self._ended = threading.RLock(), threading.Event()  # libpq's connection is not thread-safe
        self._failure: LakeflowError | None = None
        self._received = 0  # the position in the last keepalive
        self._connection = connect(config, epoch, replication=True)
        try:
            [(self._pid, timeout)] = self._connection.query(_SESSION)
            self._connection.pgconn.notice_handler = self._notice
            self._start(lsn)
        except BaseException:
            self._connection.close()
            raise
        self._read_at = self._busy_at = time.monotonic()
        every = min(STATUS_SECONDS, timeout / 4) if timeout else STATUS_SECONDS
        threading.Thread(target=self._keep_answering, args=(every,), name="slot-status", daemon=True).start()
        threading.Thread(target=self._keep_watching, name="slot-watch", daemon=True).start()

    def receive(self, seconds: float) -> Block:
        """Return the messages that arrive within that time, or sooner once they fill a block."""
        deadline, data, ends = time.monotonic() + seconds, bytearray(), [0]
        while True:
            before = len(data)
            with self._using() as connection:
                self._read(data, ends)
                socket = connection.pgconn.socket
            if len(data) >= BLOCK_BYTES or (left := deadline - time.monotonic()) <= 0:
                break
            if len(data) > before:
                time.sleep(min(_PAUSE_SECONDS, left))
            elif _wait_for_input(socket, left):
                self._read_at = time.monotonic()  # a long message may take minutes to arrive whole
        block = Block(np.frombuffer(data, np.uint8), np.array(ends, np.int64), len(data) >= BLOCK_BYTES)
        if data:
            self._read_at = time.monotonic()
            self._answer_keepalives(block)
        elif time.monotonic() - max(self._read_at, self._busy_at) > SILENCE_SECONDS:
            with self._using():
                raise self._silence()
        return block

    def confirm(self, lsn: int) -> None:
        """Let the slot free the WAL before this LSN. If the connection has failed, the next `receive` says so."""
        with suppress(LakeflowError):
            self._send_status(flushed=lsn)

    def close(self) -> None:
        """End the stream, and wait until the server has taken the last confirmation and has freed the slot."""
        with suppress(LakeflowError):
            with self._using() as connection:
                # A socket that is closed with unread input is reset, and the server may then miss what it was sent.
                socket = os.dup(connection.pgconn.socket)
                self._end(TransientError(f"The stream of the slot {self._config.slot} has been closed."))
            try:
                self._wait_until_freed()
            finally:
                os.close(socket)

    def _wait_until_freed(self) -> None:
        """Wait for the server's process to end. It reads what it was sent, at the latest, once the socket is full."""
        with closing(connect(self._config, self._epoch)) as other:
            slot = self._config.slot
            wait_until(lambda: (self._pid,) not in other.query(_HOLDERS, slot), every=0.01, timeout=CLOSE_SECONDS)

    def _start(self, lsn: int) -> None:
        names = quote(self._config.publication_name).replace("'", "''")  # a replication command has no E'' constants
        options = f"proto_version '1', publication_names '{names}'"
        command = f"START_REPLICATION SLOT {quote(self._config.slot)} LOGICAL {printed(lsn)} ({options})"
        encoded = self._connection.value(f"SELECT convert_to({literal(command)}, getdatabaseencoding())")
        self._connection.query(_SETTINGS)
        deadline = time.monotonic() + IN_USE_SECONDS
        while True:
            try:
                with self._errors():
                    self._connection.pgconn.send_query(encoded)
                    self._finish_command()
                return
            except LakeflowError as error:
                if sqlstate_of(error) != _IN_USE:
                    raise
                if time.monotonic() >= deadline:  # the server's message names the process
                    raise TransientError(
                        f"{error} A slot has one reader. Stop that process, or give this source another `slot`."
                    ) from error.__cause__
            time.sleep(0.1)

    def _finish_command(self) -> None:
        """Wait until the command has ended or begins to stream, and raise its error if it has one."""
        pgconn, status = self._connection.pgconn, driver().pq.ExecStatus
        deadline, error = time.monotonic() + SILENCE_SECONDS, None
        try:
            while True:
                while pgconn.flush() or pgconn.is_busy():
                    if time.monotonic() >= deadline:
                        raise self._silence()
                    _wait_for_input(pgconn.socket, 0.1)
                    pgconn.consume_input()
                result = pgconn.get_result()
                if result is None or result.status != status.FATAL_ERROR:
                    break
                error = error or driver().errors.error_from_result(result)
        except driver().OperationalError as lost:
            error = error or lost  # the server may have said why
        if error:
            raise error

    def _read(self, data: bytearray, ends: list[int]) -> None:
        """Append the messages that have arrived, and where each ends. The inner loop runs for each message."""
        pgconn = self._connection.pgconn
        next_message, append, end = pgconn.get_copy_data, ends.append, len(data)
        while True:
            pgconn.consume_input()  # also if the socket has nothing, since TLS may hold more
            size, message = next_message(1)
            while size > 0:
                data += message
                append(end := end + size)
                size, message = next_message(1)
            if size < 0:
                self._finish_command()
                raise TransientError(f"PostgreSQL at {self._connection.address} has ended the stream, to shut down.")
            if end >= BLOCK_BYTES or not _wait_for_input(pgconn.socket, 0):
                return

    def _answer_keepalives(self, block: Block) -> None:
        if keepalives := block.keepalives():
            self._received = keepalives[-1][0]
            if any(wants_reply for _, wants_reply in keepalives):
                self._send_status()

    def _send_status(self, flushed: int = 0, wants_reply: bool = False) -> None:
        now = time.time_ns() // 1000 - MICROS_BEFORE_2000
        with self._using() as connection:
            connection.pgconn.put_copy_data(_STATUS.pack(b"r", self._received, flushed, flushed, now, wants_reply))
            connection.pgconn.flush()

    def _keep_answering(self, every: float) -> None:
        with suppress(LakeflowError):
            while not self._ended.wait(every):
                self._send_status(wants_reply=True)

    def _keep_watching(self) -> None:
        """While nothing is read, ask on another connection what the server is doing.

        A server that decodes a large transaction may be silent for minutes, and is not dead. A server that shuts down
        takes no new connection, and would wait for as long as the caller leaves its messages unread.
        """
        try:
            while not self._ended.wait(QUIET_SECONDS / 2):
                if time.monotonic() - self._read_at >= QUIET_SECONDS:
                    with closing(connect(self._config, self._epoch)) as other:
                        if other.query(_IS_BUSY, self._pid) == [(True,)]:
                            self._busy_at = time.monotonic()
        except LakeflowError as error:
            self._end(TransientError(str(error)))

    def _notice(self, notice: "PGresult") -> None:
        """Fail if the server skips changes because the publication is missing. Before 18, that is an error."""
        warning = driver().errors.error_from_result(notice)
        if warning.sqlstate == _NOT_USABLE and not self._failure:
            self._failure = TransientError(f"PostgreSQL at {self._connection.address}: {warning.diag.message_primary}.")

    @contextmanager
    def _using(self) -> Iterator[Connection]:
        """Lend the connection to one thread. Any error ends the stream, and is raised again at each later use."""
        with self._lock:
            try:
                if not self._failure:
                    with self._errors():
                        yield self._connection
                        if self._ended.is_set():
                            return
                if self._failure:
                    raise self._failure
            except LakeflowError as error:
                self._end(error)
                raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Make the loss of the slot or the publication transient, so that capture resumes and finds the cause."""
        try:
            with self._connection.errors():
                yield
        except LakeflowError as error:
            if sqlstate_of(error) in _LOST:
                raise TransientError(str(error)) from error.__cause__
            raise

    def _end(self, failure: LakeflowError) -> None:
        with self._lock:
            self._failure = self._failure or failure
            self._ended.set()
            self._connection.close()

    def _silence(self) -> TransientError:
        return TransientError(f"PostgreSQL at {self._connection.address} has sent nothing for {SILENCE_SECONDS:g} s.")


def _wait_for_input(socket: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(socket, select.POLLIN)
    return bool(poll.poll(seconds * 1000))
