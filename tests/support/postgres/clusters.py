"""Servers of a test's own, which it may stop, crash, restore and promote."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import psycopg

from lakeflow_cdc.local.children import free_ports
from lakeflow_cdc.local.postgres import server_folder, serving
from tests.support.pipelines import wait_for
from tests.support.postgres.servers import SETTINGS


class Cluster:
    def __init__(self, server):
        self.server, self._state = server, ExitStack()

    @property
    def address(self):
        return f"127.0.0.1:{self.server.port}"

    def admin(self, script):
        return self.server.sql(script, user="postgres")

    def start(self, *settings):
        self._state.close()
        self._state.enter_context(serving(self.server, (*SETTINGS, *settings)))

    def stop(self):
        """Its port stays taken, so that a pipeline can reach no other program there."""
        self._state.close()
        held = self._state.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", self.server.port))

    def close(self):
        self._state.close()

    def back_up(self):
        """Copy its files, with the slots, while it is down."""
        self.stop()
        self._copy("data", "backup")
        self.start()

    def restore(self):
        self.stop()
        shutil.rmtree(self.server.data)
        self._copy("backup", "data")
        self.start()

    @contextmanager
    def losing_asynchronous_commits(self):
        """The WAL writer stands still in the block, and then dies. The server recovers with no new postmaster."""
        writer = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'"
        [(pid,)] = wait_for(lambda: self.admin(writer))
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGKILL)

        def has_recovered():
            with suppress(psycopg.OperationalError):
                return self.admin(writer) not in ([], [(pid,)])

        wait_for(has_recovered)

    def wait_for_replay(self, primary):
        [(end,)] = primary.admin("SELECT pg_current_wal_flush_lsn()")
        wait_for(lambda: self.admin(f"SELECT pg_last_wal_replay_lsn() >= '{end}'") == [(True,)])

    def promote(self):
        assert self.admin("SELECT pg_promote()") == [(True,)]

    def _copy(self, origin, target):
        subprocess.run(["cp", "-a", origin, target], cwd=self.server.folder, check=True)


@contextmanager
def base_backup(server, *options):
    """Yield a cluster that is not yet started, with the server's data but not its slots."""
    with server_folder() as folder:
        copy = replace(server, folder=folder, port=free_ports(1)[0])
        login = f"host=127.0.0.1 port={server.port} user=postgres dbname=postgres password={server.password}"
        copy.run("pg_basebackup", "--no-sync", "--checkpoint=fast", "-d", login, "-D", copy.data, *options)
        cluster = Cluster(copy)
        try:
            yield cluster
        finally:
            cluster.close()


@contextmanager
def standby_of(primary):
    with base_backup(primary.server, "--write-recovery-conf", "--create-slot", "--slot=standby") as standby:
        standby.start("--hot_standby_feedback=on")
        yield standby
