"""A link on loopback that drops its connections at chosen moments."""

import socket
import threading
from contextlib import suppress


class Relay:
    """`drops` is asked of each piece of a request: whether to cut "before" passing it on, or "after" the answer."""

    def __init__(self, port):
        self._listener, self._far = socket.create_server(("127.0.0.1", 0)), ("127.0.0.1", port)
        self.port, self.drops = self._listener.getsockname()[1], lambda data: None
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far, is_deaf = socket.create_connection(self._far), threading.Event()
                for ends in ((near, far, is_deaf, True), (far, near, is_deaf, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, sink, is_deaf, is_upwards):
        with suppress(OSError), source:
            while data := source.recv(2**16):
                if (verdict := self.drops(data) if is_upwards else is_deaf.is_set() and "before") == "before":
                    break
                if verdict == "after":
                    is_deaf.set()
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
