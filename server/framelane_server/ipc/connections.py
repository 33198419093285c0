"""Distributes the gRPC port's connections among the front ends.

SO_REUSEPORT would hash them, so that a few connections leave some front ends idle. The supervisor
instead passes each accepted socket to the front end that has the fewest. Over the same socket pair,
a front end returns one byte for each connection that has closed.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections import deque
from collections.abc import Callable

from framelane_server.ipc.codec import Message

_BACKLOG = 65_535  # The kernel lowers it to net.core.somaxconn.
_RETRY_SECONDS = 0.05  # After a shortage of descriptors, or of a socket pair's buffer.
_UNACKNOWLEDGED_TIMEOUT_MS = 20_000  # gRPC's default for its own listeners.
_CHECK_INTERVAL_SECONDS = 0.25
_MAX_CHECKS_PER_INTERVAL = 64  # So that many idle connections cost no more than a few.


class ReceiveConnections(Message[None]):
    """Makes a front end serve the connections from the next socket from `WorkerSockets`."""


class ConnectionDistributor:
    def __init__(self, listener: socket.socket) -> None:
        """Takes ownership of `listener`, which must be bound."""
        self._listener = listener
        # By each front end's socket, least recently used first.
        self._open_counts: dict[socket.socket, int] = {}

    def add_frontend(self) -> socket.socket:
        """Returns the socket for its `ConnectionReceiver`. Closing that removes the front end."""
        local, remote = socket.socketpair()
        local.setblocking(False)
        self._open_counts[local] = 0
        asyncio.get_running_loop().add_reader(local, self._read_closed_count, local)
        return remote

    async def accept_connections(self) -> None:
        """Runs until it is cancelled, and then closes the port."""
        loop = asyncio.get_running_loop()
        with self._listener:
            self._listener.setblocking(False)
            self._listener.listen(_BACKLOG)
            while True:
                try:
                    connection, _ = await loop.sock_accept(self._listener)
                except OSError:
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                with connection:
                    while not self._send_connection(connection):  # noqa: ASYNC110
                        await asyncio.sleep(_RETRY_SECONDS)

    def close(self) -> None:
        for frontend in list(self._open_counts):
            self._remove_frontend(frontend)

    def _send_connection(self, connection: socket.socket) -> bool:
        for frontend in sorted(self._open_counts, key=self._open_counts.__getitem__):
            with contextlib.suppress(OSError):  # It has exited, or has stopped reading.
                socket.send_fds(frontend, [b"."], [connection.fileno()])
                self._open_counts[frontend] = self._open_counts.pop(frontend) + 1
                return True
        return False

    def _read_closed_count(self, frontend: socket.socket) -> None:
        try:
            closed_count = len(frontend.recv(4096))
        except BlockingIOError:
            return
        except ConnectionError:
            closed_count = 0
        if closed_count:
            self._open_counts[frontend] -= closed_count
        else:
            self._remove_frontend(frontend)

    def _remove_frontend(self, frontend: socket.socket) -> None:
        asyncio.get_running_loop().remove_reader(frontend)
        del self._open_counts[frontend]
        frontend.close()


class ConnectionReceiver:
    """Passes each connection's descriptor to `adopt_connection`, which then owns it."""

    def __init__(self, distributor: socket.socket, adopt_connection: Callable[[int], None]) -> None:
        self._distributor, self._adopt_connection = distributor, adopt_connection
        self._loop = asyncio.get_running_loop()
        # gRPC does not report a closed connection, but its descriptor then loses its inode.
        self._connections: deque[tuple[int, int]] = deque()
        self._closed_count = 0  # Not yet reported.
        self._is_closed = False
        distributor.setblocking(False)
        self._start_reading()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._loop.remove_reader(self._distributor)
            self._distributor.close()

    def _start_reading(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._distributor, self._receive_connection)

    def _receive_connection(self) -> None:
        try:
            # The kernel would close a connection for which this process has no free descriptor.
            self._distributor.dup().close()
            data, fds, _, _ = socket.recv_fds(self._distributor, 1, 1)
        except OSError:
            self._loop.remove_reader(self._distributor)
            self._loop.call_later(_RETRY_SECONDS, self._start_reading)
            return
        if not data:
            self.close()
            return
        if not (self._connections or self._closed_count):
            self._loop.call_later(_CHECK_INTERVAL_SECONDS, self._report_closed_connections)
        self._closed_count += not fds
        for fd in fds:
            self._connections.append((fd, os.fstat(fd).st_ino))
            self._adopt_connection(_configure_connection(fd))

    def _report_closed_connections(self) -> None:
        # The oldest entries are checked first, and closed ones do not count towards the limit.
        open_count = 0
        for _ in range(len(self._connections)):
            fd, inode = self._connections.popleft()
            if not _is_open(fd, inode):
                self._closed_count += 1
                continue
            self._connections.append((fd, inode))
            if (open_count := open_count + 1) == _MAX_CHECKS_PER_INTERVAL:
                break
        if self._closed_count:
            with contextlib.suppress(OSError):
                self._closed_count -= self._distributor.send(bytes(self._closed_count))
        if (self._connections or self._closed_count) and not self._is_closed:
            self._loop.call_later(_CHECK_INTERVAL_SECONDS, self._report_closed_connections)


def _configure_connection(fd: int) -> int:
    """Sets the options that a connection would inherit from gRPC's own listener."""
    connection = socket.socket(fileno=fd)
    connection.set_inheritable(False)
    connection.setblocking(False)
    with contextlib.suppress(OSError):  # The client has already reset it.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_TIMEOUT_MS
        )
    return connection.detach()


def _is_open(fd: int, inode: int) -> bool:
    try:
        return os.fstat(fd).st_ino == inode
    except OSError:
        return False
