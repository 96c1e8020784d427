"""A pipeline as an operator has it: a file, a `run` in a process of its own, commands beside it, and a busy source."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event, Lock
from urllib.request import urlopen

from lakeflow_cdc.local.children import free_ports
from lakeflow_cdc.storage.folder import Folder
from tests.support import sinks
from tests.support.pipelines import wait_for
from tests.support.product import Product


class Writer:
    """Runs one of the statements every few milliseconds. Each is a function of a random generator."""

    def __init__(self, db, statements):
        self._db, self._statements, self._turn, self._stop = db, statements, Lock(), Event()
        self.count = 0

    @contextmanager
    def writing(self):
        with ThreadPoolExecutor(1) as pool:
            self._running = pool.submit(self._write)
            try:
                yield
            finally:
                self._stop.set()
        self._running.result()

    @contextmanager
    def held(self):
        assert not self._running.done(), self._running.result()
        with self._turn:
            yield

    def _write(self):
        generator = random.Random(1)
        while not self._stop.wait(0.2):
            with self._turn:
                self._db.sql(generator.choice(self._statements)(generator))
                self.count += 1


class Operated:
    """`keys` is the pipeline file. With `access`, the lake and the state are on S3."""

    def __init__(self, db, folder, keys, access=None):
        self.db, self.keys, self.access = db, keys, access
        self.product, self.log = Product(db, folder), folder / "run.log"
        self._jobs, self.process = ExitStack(), None
        self.save()

    def save(self):
        self.product.write(**self.keys)

    def start(self):
        [self._port] = free_ports(1)
        output = self._jobs.enter_context(self.log.open("a"))
        self.process = self._jobs.enter_context(self.product.running("run", f"--metrics={self._port}", stderr=output))

    def stop(self):
        self.process.terminate()
        assert self.process.wait(120) == 0, self.log.read_text()
        self.kill()

    def kill(self):
        self._jobs.close()
        self.process = None

    def command(self, *arguments, exits=0):
        """The tests' own Spark has no settings for S3, so there each command needs a process."""
        done = (self.product.call if self.access else self.product.invoke)(*arguments)
        assert done.returncode == exits, f"{arguments}: {done.stdout}\n{done.stderr}"
        return done

    def json(self, *arguments, exits=0):
        return json.loads(self.command(*arguments, "--json", exits=exits).stdout)

    def status(self):
        return json.loads((self.product.call if self.access else self.product.invoke)("status", "--json").stdout)

    def tables(self):
        return {table["table"].partition(".")[2]: table for table in self.status()["tables"]}

    def metrics(self):
        with urlopen(f"http://127.0.0.1:{self._port}/metrics") as response:
            return response.read().decode()

    def until(self, condition):
        """Fails as soon as `run` ends."""
        found = wait_for(lambda: self.process.poll() is not None or condition(), every=1)
        assert self.process.poll() is None, self.log.read_text()
        return found

    def until_state(self, table, state):
        return self.until(lambda: (status := self.tables().get(table, {})).get("state") == state and status)

    @property
    def lake(self):
        return Folder(self.keys["sink"]["path"], self.access)

    def landed(self, table, database=None):
        """As a reader that is not Spark has it."""
        folder = self.lake / (database or self.db.name) / table
        if self.keys["sink"]["format"] == "delta":
            return sinks.read_with_deltalake(folder.location, folder.delta_options)
        return sinks.rows_of_iceberg(sinks.open_with_pyiceberg(None, None, None, folder.location))
