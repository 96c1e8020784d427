"""A TCP proxy on loopback that can drop its connections, refuse new ones, or go silent."""

import socket
from contextlib import suppress
from threading import Event, Thread


class Proxy:
    def __init__(self, port):
        self.upstream, self.refuses, self.refused = port, False, 0
        self.flows = Event()  # cleared, it swallows nothing and passes nothing on
        self.flows.set()
        self._listener, self._sockets = socket.create_server(("127.0.0.1", 0)), []
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.drop()
        self.flows.set()

    def drop(self):
        while self._sockets:
            _close(self._sockets.pop())

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    if self.refuses:
                        raise ConnectionRefusedError
                    server = socket.create_connection(("127.0.0.1", self.upstream))
                except OSError:
                    self.refused += 1
                    _close(client)
                    continue
                self._sockets += [client, server]
                for ends in ((client, server), (server, client)):
                    Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.flows.wait()
                sink.sendall(data)
        _close(sink)


def _close(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
