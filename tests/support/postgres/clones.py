"""A copy of a server's data, which a test may start and stop with `serving` as often as it likes."""

from contextlib import contextmanager
from dataclasses import replace

from lakeflow_cdc.local.children import free_ports
from lakeflow_cdc.local.postgres import server_folder


@contextmanager
def clone_of(server, *options):
    with server_folder() as folder:
        clone = replace(server, folder=folder, port=free_ports(1)[0])
        login = f"host=127.0.0.1 port={server.port} user=postgres dbname=postgres"
        clone.run("pg_basebackup", "-d", login, "-D", clone.data, "--no-sync", "--checkpoint=fast", *options)
        yield clone
