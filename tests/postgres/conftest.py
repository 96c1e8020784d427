import pytest

from tests.support.in_memory.rig import in_memory


@pytest.fixture
def db(pg):
    return pg


@pytest.fixture
def rig(db, tmp_path):
    """The real jobs on a real PostgreSQL, with Kafka, Spark and the lake in memory."""
    with in_memory(db, tmp_path) as rig:
        yield rig
