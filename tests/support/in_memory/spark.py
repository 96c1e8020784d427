"""A Spark session: its settings, its Kafka source and a streaming query."""

import json
import traceback
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from threading import Event, Thread
from types import SimpleNamespace

from pyspark.errors import StreamingQueryException

from tests.support.in_memory.expressions import Partial
from tests.support.in_memory.frames import Frame, names_in

_LOOK_SECONDS = 0.02  # so that a job which waits for its query sees its `stop` soon


class Conf(dict):
    set, unset = dict.__setitem__, dict.__delitem__


class Session(Partial):
    def __init__(self, broker):
        self.broker, self.conf = broker, Conf({"spark.master": "local", "spark.sql.shuffle.partitions": "2"})
        self.tables = {}  # by its name in SQL, each table of the lake
        self.task_attempts, self.persisted = 1, set()
        self.kafka_reads, self.python_stages = 0, 0  # how many there have been
        self.batch_offsets = None  # a function that gives how many the next batch takes, in place of all

    @property
    def read(self):
        return _Reader(self)

    readStream = read

    def frame(self, names, tuples):
        return Frame(self, tuple(names), lambda: tuples)

    def range(self, end, numPartitions=None):
        return self.frame(["id"], [(number,) for number in range(end)])

    def createDataFrame(self, rows, schema):
        return self.frame(names_in(schema), rows)

    def table(self, sql_name):
        return self.tables[sql_name].read()

    def messages(self, spans):
        """`spans` has the offsets of each topic."""
        records = ((topic, record) for topic, span in spans.items() for record in self._log(topic).committed(*span))
        tuples = [(topic, record.offset, record.key, record.value) for topic, record in records]

        def read():
            self.kafka_reads += 1
            return tuples

        return Frame(self, ("topic", "offset", "key", "value"), read)

    def stable_end(self, topic):
        return self._log(topic).stable_end

    def _log(self, topic):
        if self.broker.is_down:
            raise StreamingQueryException("org.apache.kafka.common.errors.TimeoutException: the broker is down")
        return self.broker.log(topic)


@dataclass(frozen=True)
class _Reader:
    """Also the stream that it loads, and the writer of that."""

    session: Session
    settings: dict = field(default_factory=dict)

    def options(self, **more):
        return replace(self, settings=self.settings | more)

    def option(self, name, value):
        return self.options(**{name: value})

    def format(self, name):
        assert name == "kafka"
        return self

    def offsets(self, which):
        return {topic: offsets["0"] for topic, offsets in json.loads(self.settings[which]).items()}

    def load(self):
        if "endingOffsets" not in self.settings:
            return SimpleNamespace(writeStream=self)
        starts, ends = self.offsets("startingOffsets"), self.offsets("endingOffsets")
        assert all(end <= self.session.stable_end(topic) for topic, end in ends.items()), "Spark would wait for ever"
        return self.session.messages({topic: (start, ends[topic]) for topic, start in starts.items()})

    def foreachBatch(self, handler):
        return self.options(handler=handler)

    def trigger(self, availableNow=False, processingTime=None):
        return self.options(once=availableNow)

    def start(self):
        return Query(self.session, self.offsets("startingOffsets"), self.settings)


class Query(Partial):
    def __init__(self, session, starts, settings):
        self._session, self._offsets, self._settings = session, starts, settings
        self._stopped, self._outcome = Event(), Future()
        self.recentProgress, self.lastProgress = [], None
        checkpoint = Path(settings["checkpointLocation"])
        checkpoint.mkdir(parents=True)
        (checkpoint / "metadata").touch()
        self._thread = Thread(target=self._run, daemon=True)
        self._thread.start()

    def awaitTermination(self, timeout):
        return bool(wait([self._outcome], min(timeout, _LOOK_SECONDS)).done) and self._outcome.result()

    def stop(self):
        self._stopped.set()
        self._thread.join()

    def _run(self):
        try:
            self._batches()
        except Exception:
            self._outcome.set_exception(StreamingQueryException(f"[STREAM_FAILED] {traceback.format_exc()}"))
        except BaseException as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(True)

    def _batches(self):
        session, numbers, once = self._session, count(), self._settings["once"]
        ends = self._ends()
        while not self._stopped.is_set():
            if any(ends[topic] > offset for topic, offset in self._offsets.items()):
                most = session.batch_offsets() if session.batch_offsets else int(self._settings["maxOffsetsPerTrigger"])
                spans = {topic: (start, min(start + most, ends[topic])) for topic, start in self._offsets.items()}
                self._settings["handler"](session.messages(spans), number := next(numbers))
                self._offsets = {topic: end for topic, (_, end) in spans.items()}
                self.lastProgress = {"batchId": number, "durationMs": {}}
            elif once:
                return
            else:
                self._stopped.wait(_LOOK_SECONDS)
            ends = ends if once else self._ends()

    def _ends(self):
        return {topic: self._session.stable_end(topic) for topic in self._offsets}
