"""Whatever the dice choose, the lake ends equal to the source, and shows only states of it on the way, in order."""

import os

import pytest

from lakeflow_cdc.apply.schedule import retries
from lakeflow_cdc.model.state import failures, recopy_policy
from lakeflow_cdc.sources.mysql.binlog import reader
from tests.support.crashes import at
from tests.support.simulation import Simulation, first_stray

SEEDS, ROUNDS = range(3 * int(os.environ.get("FUZZ_ROUNDS", "1"))), 6


@pytest.fixture
def connection(db, monkeypatch):
    monkeypatch.setattr(reader, "SEGMENT_BYTES", 600)  # so that some transactions are sent in parts
    monkeypatch.setattr(retries, "LARGE_BYTES", 1)  # so that any merge which fails may be split
    monkeypatch.setattr(recopy_policy, "RECOPIES_A_DAY", 1000)
    for name, value in {"RETRY_SECONDS": (0, 0), "SURVIVAL_SECONDS": 0, "MAX_DEATHS": 1000}.items():
        monkeypatch.setattr(failures, name, value)
    with db.server.connect(db.name) as connection:
        yield connection


@pytest.mark.parametrize("seed", SEEDS)
def test_no_version_goes_back_or_shows_part_of_a_transaction_and_the_last_equals_the_source(rig, connection, seed):
    simulation = Simulation(rig, seed, connection)
    simulation.play(ROUNDS)
    simulation.finish()
    assert simulation.faults() == [], "\n".join(simulation.story)


class WithGaps(Simulation):
    """In place of `resnapshot`, a write that the log does not show calls for a new copy, which compares."""

    def copy_again(self):
        table, (first, second) = self.dice.choice(["numbered", "collated"]), self.dice.sample(range(1, 13), 2)
        self.sql("SET binlog_format = STATEMENT", f"UPDATE {table} SET v = {next(self.numbers)} WHERE id = '{first}'")
        self.sql(f"DELETE FROM {table} WHERE id = '{second}'", "SET binlog_format = ROW")
        self.capture()
        self.apply()
        self.write(table)
        self.snapshot()


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_no_healed_version_goes_back_or_shows_part_of_a_transaction(rig, connection, seed):
    simulation = WithGaps(rig, seed, connection)
    with at("apply.differences_merged", lambda **_: None):
        simulation.play(ROUNDS)
        simulation.finish()
        simulation.copy_again()
        simulation.finish()
    assert simulation.faults() == [], "\n".join(simulation.story)


def test_simulation_finds_a_version_with_part_of_a_transaction(rig, connection):
    simulation = Simulation(rig, 1, connection)
    simulation.finish()
    simulation.sql("UPDATE numbered SET v = 0")
    table = rig.target("numbered")
    table.update({"v": "0"}, "id = 1")
    edited = table.version()
    simulation.finish()
    assert f"Version {edited} of numbered goes back, or shows part of a transaction" in simulation.faults()


@pytest.mark.parametrize(("versions", "stray"), [("aabd", None), ("abab", None), ("bda", 2), ("ax", 1)])
def test_versions_may_repeat_and_skip_states_but_not_go_back(versions, stray):
    assert first_stray(list(versions), list("abcabd")) == stray
