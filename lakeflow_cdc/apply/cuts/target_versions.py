"""Remembers each target's version, so that the lake is asked about a target mainly when its rows have changed."""

import heapq
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta

from lakeflow_cdc.lake.protocol import Lake
from lakeflow_cdc.model.error_policy import blame, cause_of
from lakeflow_cdc.model.names import TableName
from lakeflow_cdc.telemetry.failpoints import failpoint
from lakeflow_cdc.telemetry.logs import log

# Maintenance makes new versions too, and the old ones expire. So trust in a version lapses, later each time.
FIRST_TRUST_SECONDS, LONGEST_TRUST_SECONDS = 600.0, 3600.0
RENEWALS_AT_A_TIME = 20  # so that no one batch pays for all idle targets
_THREADS = 8


@dataclass(frozen=True)
class _CachedVersion:
    content: str
    version: int
    trust_seconds: float
    is_expired: bool = False


class TargetVersions:
    """A cache of versions. An entry holds while its target's content digest is the same, and until it expires."""

    def __init__(self, lake: Lake, retain: timedelta, clock: Callable[[], float] = time.monotonic) -> None:
        self._lake, self._clock = lake, clock
        self._longest = min(LONGEST_TRUST_SECONDS, max(retain.total_seconds() / 2, 10))
        self._cached: dict[TableName, _CachedVersion] = {}
        self._expiries: list[tuple[float, TableName]] = []  # a heap, with one entry for each target
        self._trusted_until: dict[TableName, float] = {}  # may be later than the target's entry in the heap
        self._unreadable: set[TableName] = set()

    def expire(self) -> list[TableName]:
        """Return a few targets whose versions are no longer trusted, and which `of` will therefore read again."""
        now, expired = self._clock(), list[TableName]()
        while self._expiries and self._expiries[0][0] <= now and len(expired) < RENEWALS_AT_A_TIME:
            _, name = heapq.heappop(self._expiries)
            if self._trusted_until[name] > now:
                heapq.heappush(self._expiries, (self._trusted_until[name], name))
                continue
            del self._trusted_until[name]
            if name in self._cached:
                self._cached[name] = replace(self._cached[name], is_expired=True)
                expired.append(name)
        return expired

    def of(self, contents: Mapping[TableName, str]) -> dict[TableName, int]:
        """Return the targets' versions, leaving out any that cannot be read. No step may be writing those targets."""
        now = self._clock()
        same = {
            name: cached
            for name, content in contents.items()
            if (cached := self._cached.get(name)) and cached.content == content
        }
        names = [name for name in contents if name not in same or same[name].is_expired]
        with ThreadPoolExecutor(_THREADS) as pool:
            versions = list(pool.map(self._read, names))
        for name, version in zip(names, versions, strict=True):
            if version is None:
                self._cached.pop(name, None)
            else:
                trust = min(2 * same[name].trust_seconds if name in same else FIRST_TRUST_SECONDS, self._longest)
                self._cached[name] = _CachedVersion(contents[name], version, trust)
                if name not in self._trusted_until:
                    heapq.heappush(self._expiries, (now + trust, name))
                self._trusted_until[name] = now + trust
        return {name: self._cached[name].version for name in contents if name in self._cached}

    def _read(self, target: TableName) -> int | None:
        try:
            failpoint("apply.version", table=target)
            table = self._lake.table(target)
            version = table.version() if table.exists() else None
        except Exception as error:
            if blame(error) != "table":
                raise
            if target not in self._unreadable:
                log.warning("%s is left out of the cuts while its version cannot be read. %s", target, cause_of(error))
            self._unreadable.add(target)
            return None
        self._unreadable.discard(target)
        return version
