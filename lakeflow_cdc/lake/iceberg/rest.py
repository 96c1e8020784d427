"""pyiceberg's REST client, which by itself would wait forever for a catalog that hangs."""

from functools import partial
from typing import Any

from pyiceberg.catalog.rest import RestCatalog

TIMEOUT_SECONDS = 60


class TimedRestCatalog(RestCatalog):
    def _config_headers(self, session: Any) -> None:
        # pyiceberg calls this first for each new session, and so before any request.
        session.request = partial(session.request, timeout=TIMEOUT_SECONDS)
        super()._config_headers(session)
