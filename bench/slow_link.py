"""A loopback TCP relay that behaves like a distant, narrow or failing link.

    python slow_link.py TARGET_PORT --rtt-ms 40 --mbit 100

prints the port it listens on. It counts bytes from outside, so it also checks a client's own
statistics. It ends TCP on both sides, so it shows an application's flow control but not the
kernel's congestion control.
"""

import argparse
import contextlib
import queue
import socket
import threading
import time

CHUNK_BYTES = 256 * 1024
MAX_CHUNKS_IN_FLIGHT = 4096


class SlowLink:
    """Relays 127.0.0.1:`port` to 127.0.0.1:`target_port` on background threads."""

    def __init__(
        self, target_port: int, rtt_ms: float = 0.0, mbit: float | None = None, port: int = 0
    ) -> None:
        self.bytes_up = 0
        self.bytes_down = 0
        self.connections = 0
        # Counts of all bytes, both ways and rising, at which it cuts. It takes each off as it does.
        self.cut_points: list[int] = []
        # While this is set, new connections are accepted and get nowhere.
        self.down = False
        self._cutting = threading.Lock()
        self._lost: set[socket.socket] = set()
        self._target_port = target_port
        self.set_speed(rtt_ms, mbit)
        self._sockets: list[socket.socket] = []
        self._listener = socket.create_server(("127.0.0.1", port))
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def set_speed(self, rtt_ms: float, mbit: float | None) -> None:
        self._delay_s = rtt_ms / 2000
        self._seconds_per_byte = 8 / (mbit * 1e6) if mbit else 0.0

    def cut(self) -> None:
        """Drops every open connection, with the data in flight. New ones are still accepted."""
        sockets, self._sockets = self._sockets, []
        for end in sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def close(self) -> None:
        """Cuts the link, and refuses new connections."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def blackhole(self) -> None:
        """From now on the open connections drop all that they get, and neither end is told."""
        self._lost.update(self._sockets)

    def _accept(self) -> None:
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            self.connections += 1
            if self.down:
                self._lost.add(client)
                continue
            try:
                server = socket.create_connection(("127.0.0.1", self._target_port))
            except OSError:
                client.close()
                continue
            for source, sink, counter in (
                (client, server, "bytes_up"),
                (server, client, "bytes_down"),
            ):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.append(source)
                in_flight: queue.Queue[tuple[float, bytes]] = queue.Queue(MAX_CHUNKS_IN_FLIGHT)
                threading.Thread(
                    target=self._read, args=(source, in_flight, counter), daemon=True
                ).start()
                threading.Thread(target=self._deliver, args=(sink, in_flight), daemon=True).start()

    def _read(
        self, source: socket.socket, in_flight: queue.Queue[tuple[float, bytes]], counter: str
    ) -> None:
        line_free_at = 0.0
        with contextlib.suppress(OSError):
            while chunk := source.recv(CHUNK_BYTES):
                if source in self._lost:
                    continue
                with self._cutting:
                    before = self.bytes_up + self.bytes_down
                    cuts = bool(self.cut_points) and self.cut_points[0] < before + len(chunk)
                    if cuts:
                        chunk = chunk[: max(self.cut_points.pop(0) - before, 0)]
                    setattr(self, counter, getattr(self, counter) + len(chunk))
                if cuts:
                    in_flight.put((0.0, chunk))
                    time.sleep(0.002)  # For the part before the cut to arrive.
                    self.cut()
                    break
                line_free_at = (
                    max(line_free_at, time.monotonic()) + len(chunk) * self._seconds_per_byte
                )
                in_flight.put((line_free_at + self._delay_s, chunk))
                # Keep about 10 ms queued, so that the line never idles while this thread sleeps.
                time.sleep(max(0.0, line_free_at - time.monotonic() - 0.01))
        if source not in self._lost:
            in_flight.put((0.0, b""))

    @staticmethod
    def _deliver(sink: socket.socket, in_flight: queue.Queue[tuple[float, bytes]]) -> None:
        with contextlib.suppress(OSError):
            while True:
                due, chunk = in_flight.get()
                if not chunk:
                    sink.shutdown(socket.SHUT_WR)
                    return
                time.sleep(max(0.0, due - time.monotonic()))
                sink.sendall(chunk)


def main() -> None:
    parser = argparse.ArgumentParser(description="A slow link to a port on loopback.")
    parser.add_argument("target_port", type=int)
    parser.add_argument("--rtt-ms", type=float, default=0.0)
    parser.add_argument("--mbit", type=float, help="bandwidth each way, per connection")
    args = parser.parse_args()
    print(SlowLink(args.target_port, args.rtt_ms, args.mbit).port, flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main()
