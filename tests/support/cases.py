"""The SQL files in tests/cases. docs/contributing.md says how to write one."""

import re
from dataclasses import dataclass
from pathlib import Path

from tests.support import servers

_IN_MARIADB = {"cte_max_recursion_depth": "max_recursive_iterations", "0900_bin": "nopad_bin"}


@dataclass(frozen=True)
class Case:
    name: str
    before: str
    after: str
    needs: list[str]
    may_recopy: bool

    @classmethod
    def read(cls, path):
        text = path.read_text()
        if servers.has("mariadb"):
            for mysql, mariadb in _IN_MARIADB.items():
                text = text.replace(mysql, mariadb)
        before, after = text.split("-- @after\n")
        needs = re.findall(r"^-- @needs (.*)$", before, re.M)
        return cls(path.stem, before, after, needs, "-- @may-recopy" in before)

    @property
    def runs_here(self):
        return servers.has(*self.needs)


CASES = [Case.read(path) for path in sorted((Path(__file__).parent.parent / "cases").glob("*.sql"))]
