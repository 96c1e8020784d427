"""MySQL writes a commit to the binlog before InnoDB shows it to readers. This waits out the difference.

Without it, a commit before the low watermark could be missing from the chunk, the backfill and the stream alike.
"""

import re
import time

from lakeflow_cdc.sources.mysql.connection import Connection

_DEADLINE_SECONDS = 5
_POLL_SECONDS = 0.001


def wait_until_visible(connection: Connection) -> bool:
    mode, owned = connection.query("SELECT @@global.gtid_mode, @@global.gtid_owned")[0]
    # A transaction owns its GTID from before its write to the binlog until after its commit.
    if owned:
        gtids = re.sub(r"#\d+", "", owned)  # without the owners' thread ids
        if connection.value("SELECT WAIT_FOR_EXECUTED_GTID_SET(%s, %s)", gtids, _DEADLINE_SECONDS) != "0":
            return False
    return mode == "ON" or _no_anonymous_commit(connection)


def _no_anonymous_commit(connection: Connection) -> bool:
    deadline = time.monotonic() + _DEADLINE_SECONDS
    while connection.query("SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'")[0][1] != "0":
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
