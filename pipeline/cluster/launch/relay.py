"""A program that relays TCP on loopback at a set rate and delay. `shapers.py` runs it.

    relay.py HOST PORT BYTES_PER_S DELAY_S

It prints the port that it listens on, then obeys `shape` and `pass` lines on its standard input,
and ends with that input, so it cannot outlive its parent. It imports nothing of the package, to
start at once and stay small. Threads, not asyncio, whose timers round up to a millisecond.
"""

import contextlib
import socket
import sys
import threading
import time
from collections import deque

PIECE_S = 0.001  # data moves in pieces that take this long on the wire
SLACK_S = 0.02  # queued ahead of the wire, so that a late wake-up costs no throughput
MIN_PIECE, MAX_PIECE = 1500, 1 << 18
SOCKET_BUFFER = 1 << 18


class Wire:
    """One direction of a link, shared by all the connections that cross it."""

    def __init__(self, bytes_per_s: float, delay_s: float, shaping: threading.Event) -> None:
        self._bytes_per_s, self._delay_s, self._shaping = bytes_per_s, delay_s, shaping
        self._piece = min(max(int(bytes_per_s * PIECE_S), MIN_PIECE), MAX_PIECE)
        self.window = int(bytes_per_s * (delay_s + SLACK_S)) + self._piece
        self._free_at = 0.0
        self._lock = threading.Lock()

    def piece(self) -> int:
        return self._piece if self._shaping.is_set() else MAX_PIECE

    def arrival(self, size: int) -> float:
        """Book the wire for `size` bytes, and return when the last of them reaches the far end."""
        if not self._shaping.is_set():
            return 0.0
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic()) + size / self._bytes_per_s
            return self._free_at + self._delay_s


class Flow:
    """One direction of a connection. It holds at most the wire's window and one more piece."""

    def __init__(self, source: socket.socket, sink: socket.socket, wire: Wire) -> None:
        self._source, self._sink, self._wire = source, sink, wire
        self._pieces: deque[tuple[float, bytes]] = deque()  # an empty piece is the end
        self._held = 0
        self._changed = threading.Condition()

    def read(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._held < self._wire.window)
            try:
                data = self._source.recv(self._wire.piece())
            except OSError:
                data = b""
            with self._changed:
                self._pieces.append((self._wire.arrival(len(data)), data))
                self._held += len(data)
                self._changed.notify_all()
            if not data:
                return

    def write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pieces)
                due, data = self._pieces.popleft()
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            if not data:
                _shut(self._sink, socket.SHUT_WR)
                return
            try:
                self._sink.sendall(data)
            except OSError:
                _shut(self._source, socket.SHUT_RDWR)  # ends `read`; what it still holds is dropped
            with self._changed:
                self._held -= len(data)
                self._changed.notify_all()


def _shut(connection: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(how)


def _relay(client: socket.socket, target: tuple[str, int], inward: Wire, outward: Wire) -> None:
    # When the target is not listening yet, the client sees a closed connection and tries again.
    with client, contextlib.suppress(OSError), socket.create_connection(target) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BUFFER)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER)
        flows = Flow(client, server, inward), Flow(server, client, outward)
        jobs = [job for flow in flows for job in (flow.read, flow.write)]
        threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def _accept(listener: socket.socket, target: tuple[str, int], wires: list[Wire]) -> None:
    while True:
        with contextlib.suppress(ConnectionAbortedError):
            client, _ = listener.accept()
            threading.Thread(target=_relay, args=(client, target, *wires), daemon=True).start()


def main(host: str, port: str, bytes_per_s: str, delay_s: str) -> None:
    shaping = threading.Event()
    shaping.set()
    wires = [Wire(float(bytes_per_s), float(delay_s), shaping) for _ in range(2)]
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=_accept, args=(listener, (host, int(port)), wires), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    for line in sys.stdin:
        if line.strip() == "shape":
            shaping.set()
        else:
            shaping.clear()
        print("done", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
