"""The SQL files in tests/cases. docs/contributing.md says how to write one."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Case:
    name: str
    before: str
    after: str
    stops: str | None  # a pattern for the reason, if some table of the case cannot be replicated

    @classmethod
    def read(cls, path):
        before, after = path.read_text().split("-- @after\n")
        stops = re.search(r"^-- @stops (.*)$", before, re.M)
        return cls(path.stem, before, after, stops and stops[1])

    def runs_on(self, server):
        return self.name != "tagged-gtid" or not server.sql("SELECT VERSION()")[0][0].startswith("8.0")


CASES = [Case.read(path) for path in sorted((Path(__file__).parent.parent / "cases").glob("*.sql"))]
